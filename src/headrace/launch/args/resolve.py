"""Resolves server arguments from keywords or a command line. Each is honoured, ignored with a warning, or rejected."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.config.options import convert_options, option
from headrace.config.server_args import SECRETS, Flags
from headrace.errors import StartupError
from headrace.launch.args.kv_cache import check_kv_cache_args
from headrace.launch.args.parallel import resolve_parallel_args
from headrace.launch.args.speculative import resolve_speculative_args
from headrace.launch.logs import start_logging

ALIASES = {
    "model": "model_path",
    "cuda_graph_max_bs": "cuda_graph_max_bs_decode",
    "disable_cuda_graph": "disable_decode_cuda_graph",
    "max_loras_per_batch": "max_device_loras",
    "speculative_draft_model": "speculative_draft_model_path",
    "tp": "tp_size",
    "tensor_parallel_size": "tp_size",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
    "pipeline_parallel_size": "pp_size",
    "nccl_init_addr": "dist_init_addr",
    "log_requests_format": "log_format",
}
# SGLang's flags that change only how fast it runs, each with its default.
TUNING: dict[str, Any] = {
    **dict.fromkeys(["attention_backend", "sampling_backend", "grammar_backend", "moe_runner_backend"]),
    **dict.fromkeys(["prefill_attention_backend", "decode_attention_backend", "mm_attention_backend"]),
    **dict.fromkeys(["lora_backend", "fp8_gemm_runner_backend", "torch_compile_max_bs", "cuda_graph_max_bs_prefill"]),
    **dict.fromkeys(["schedule_conservativeness", "num_continuous_decode_steps", "tokenizer_worker_num"]),
    **dict.fromkeys(["moe_a2a_backend", "deepep_mode", "load_balance_method", "pp_max_micro_batch_size"]),
    **dict.fromkeys(["hicache_write_policy", "hicache_io_backend", "hicache_mem_layout"]),
    **dict.fromkeys(["disaggregation_transfer_backend", "disaggregation_ib_device"]),
    **dict.fromkeys(["enable_torch_compile", "enable_mixed_chunk", "enable_two_batch_overlap"], False),
    **dict.fromkeys(["enable_p2p_check", "disable_custom_all_reduce", "enable_symm_mem", "enable_nccl_nvls"], False),
    **dict.fromkeys(["disable_shared_experts_fusion", "disable_prefill_cuda_graph"], False),
}
# SGLang needs these to allow what is always allowed here.
ALWAYS_ON = (
    "enable_cache_report",
    "enable_custom_logit_processor",
    "enable_dp_lm_head",
    "enable_memory_saver",
    "enable_return_hidden_states",
    "enable_return_routed_experts",
    "sleep_on_idle",
)
# SGLang's flags that would change results or topology. Only the default is accepted.
UNSUPPORTED: dict[str, Any] = {"tokenizer_mode": "auto"}
# The flags that determine a `MetaModel`: its shapes, its quantisation and its device.
META_MODEL_FLAGS = frozenset(
    {"model_path", "revision", "download_dir", "load_format", "json_model_override_args"}
    | {"quantization", "dtype", "device", "base_gpu_id", "log_level", "log_format"}
)

logger = logging.getLogger(__name__)


def resolve_flags(given: Mapping[str, Any]) -> Flags:
    """Also sets up logging, since that is a flag. None stands for a flag's default."""
    values = with_config(given)
    for name in ALWAYS_ON:
        values.pop(name, None)
    ignored = [name for name in TUNING if values.pop(name, TUNING[name]) != TUNING[name]]
    for name, default in UNSUPPORTED.items():
        if str(value := values.pop(name, default)) != str(default):
            shown = "" if value is True else f" {value}"
            raise StartupError(f"{option(name)}{shown} is not supported.")
    if "model_path" not in values:
        raise StartupError("Name a model: a folder, or an id on the Hugging Face Hub.")
    if admin_key := os.environ.get("SGLANG_ADMIN_API_KEY"):
        values.setdefault("admin_api_key", admin_key)
    if values.get("lora_paths"):
        values["enable_lora"] = True
    flags = convert_options(Flags, values, SECRETS)
    if not flags.enable_lora and (
        unused := values.keys() & {"max_device_loras", "max_lora_rank", "lora_target_modules"}
    ):
        raise StartupError(f"{option(min(unused))} has no effect without --enable-lora.")
    start_logging(flags.log_level, flags.log_format)
    if ignored:
        logger.warning("These flags tune SGLang, and have no effect here: %s.", ", ".join(map(option, ignored)))
    if (folder := flags.allowed_local_media_path) is not None and not (folder and Path(folder).expanduser().is_dir()):
        raise StartupError(f"--allowed-local-media-path {folder} is not a folder.")
    flags = resolve_parallel_args(resolve_speculative_args(flags))
    check_kv_cache_args(flags, values)
    return flags


def with_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that are set, by canonical name. They override those of a --config file."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = _canonical_name(key)
        if value is not None and values.setdefault(name, value) is not value and values[name] != value:
            raise StartupError(f"{option(name)} is given twice, once as {key}, and the values differ.")
    if (path := values.pop("config", None)) is None:
        return values
    from headrace.config.yaml_file import read_config  # YAML is slow to import

    return with_config(read_config(Path(path), _canonical_name)) | values


def _canonical_name(key: str) -> str:
    name = key.lstrip("-").replace("-", "_")
    return ALIASES.get(name, name)
