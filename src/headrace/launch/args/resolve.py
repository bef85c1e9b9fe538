"""Resolves server arguments from keywords or a command line. Each is honoured, ignored with a warning, or rejected."""

import argparse
import json
import logging
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import inspect

from headrace.config.server_args import SECRETS, Flags, check_allowed_hosts
from headrace.errors import StartupError
from headrace.launch.args.kv_cache import check_kv_cache_args
from headrace.launch.args.parallel import resolve_parallel_args
from headrace.launch.args.speculative import resolve_speculative_args
from headrace.launch.logs import start_logging
from headrace.quoting import suggestion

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
JSON_FLAGS = frozenset({"limit_mm_data_per_request", "default_chat_template_kwargs", "preferred_sampling_params"})
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+")  # as a browser sends it
SUFFIXES = {"k": 1000, "K": 1000, "M": 1000**2, "Ki": 1024, "Mi": 1024**2}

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
    flags = _convert(values)
    if not flags.enable_lora and (
        unused := values.keys() & {"max_device_loras", "max_lora_rank", "lora_target_modules"}
    ):
        raise StartupError(f"{option(min(unused))} has no effect without --enable-lora.")
    start_logging(flags.log_level, flags.log_format)
    if ignored:
        logger.warning("These flags tune SGLang, and have no effect here: %s.", ", ".join(map(option, ignored)))
    if (folder := flags.allowed_local_media_path) is not None and not (folder and Path(folder).expanduser().is_dir()):
        raise StartupError(f"--allowed-local-media-path {folder} is not a folder.")
    for origin in flags.allowed_origins:
        if not ORIGIN.fullmatch(origin):
            raise StartupError(f"--allowed-origins {origin} is not an origin, which looks like https://example.com.")
    check_allowed_hosts(flags.allowed_hosts)
    _check_overrides(flags.json_model_override_args)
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


def add_flag_options(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Options that are not given stay out of the namespace, so that `Flags` alone has the defaults."""

    def add(name: str, is_switch: bool, **details: Any) -> None:
        if only is not None and name not in only:
            return
        spellings = [option(name), *(option(alias) for alias, target in ALIASES.items() if target == name)]
        details.setdefault("action", "store_true" if is_switch else "store")
        group.add_argument(*spellings, dest=name, default=argparse.SUPPRESS, **details)

    group: Any = parser
    add("config", False, help="a YAML file of flags, which the command line overrides", metavar="FILE")
    struct = inspect.type_info(Flags)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
        kind, description = field.type.type, field.type.extra_json_schema["description"]
        if title := field.type.extra_json_schema.get("title"):
            group = parser.add_argument_group(title)
        if isinstance(kind, inspect.BoolType):
            add(field.name, True, help=description)
        elif kind == inspect.type_info(bool | None):
            add(field.name, True, help=description, action=argparse.BooleanOptionalAction)
        elif isinstance(kind, inspect.ListType):
            add(field.name, False, help=description, nargs="+", action="extend", metavar="VALUE")
        elif field.name == "logits_processors":
            add(field.name, False, help=description, nargs="+", action="extend", metavar="NAME=MODULE:CLASS")
        else:
            description += "" if field.default in (None, msgspec.NODEFAULT) else f" (default: {field.default})"
            metavar = "|".join(map(str, kind.values)) if isinstance(kind, inspect.LiteralType) else "VALUE"
            add(field.name, False, help=description, metavar=metavar)
    for name, default in (TUNING | UNSUPPORTED | dict.fromkeys(ALWAYS_ON, False)).items():
        add(name, default is False, help=argparse.SUPPRESS)


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _canonical_name(key: str) -> str:
    name = key.lstrip("-").replace("-", "_")
    return ALIASES.get(name, name)


def _convert(values: dict[str, Any]) -> Flags:
    converted = {}
    kinds = {field.name: field.type for field in msgspec.structs.fields(Flags)}
    for name, value in values.items():
        if name not in kinds:
            raise StartupError(f"There is no flag {name}.{suggestion(name, kinds)}")
        kind = get_args(kinds[name])[0]
        if (get_origin(kind) is list or name == "logits_processors") and isinstance(value, str):
            value = [value]
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif name.endswith(("_tokens", "_size", "_length", "_bytes", "_pixels")) and isinstance(value, str):
            value = _token_count(value)
        elif name == "json_model_override_args" and isinstance(value, dict):
            value = json.dumps(value)
        elif name == "logits_processors" and isinstance(value, list):
            value = dict(str(entry).partition("=")[::2] for entry in value)
        elif name in JSON_FLAGS and isinstance(value, str):
            with suppress(ValueError):
                value = json.loads(value)
        elif name == "lora_paths":
            value = _lora_entries(value)
        elif name == "log_level" and isinstance(value, str):
            value = value.lower()
        try:
            converted[name] = msgspec.convert(value, kinds[name], strict=False)
        except msgspec.ValidationError as error:
            shown = "that" if name in SECRETS else repr(value)
            reason = f"{error}."
            if get_origin(kind) is Literal:
                reason = f"it is one of {', '.join(get_args(kind))}.{suggestion(str(value), get_args(kind))}"
            raise StartupError(f"{option(name)} cannot be {shown}: {reason}") from None
    return Flags(**converted)


def _lora_entries(given: Any) -> Any:
    """From Python, --lora-paths may also be a mapping of names to paths, and paths may be `Path` objects."""
    if isinstance(given, Mapping):
        given = [{"lora_name": name, "lora_path": path} for name, path in given.items()]
    return msgspec.to_builtins(given, enc_hook=str)


def _token_count(text: str) -> int | str:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKM]|Ki|Mi)", text)
    return round(float(match[1]) * SUFFIXES[match[2]]) if match else text


def _check_overrides(text: str) -> None:
    try:
        msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError as error:
        raise StartupError(f"--json-model-override-args must be a JSON object: {error}.") from None
