"""Builds a `ModelRunner` from flags and a checkpoint: loads the model, sizes the KV cache and captures graphs."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from headrace.config.hf_config import has_safetensors, read_config
from headrace.config.model_info import model_info
from headrace.config.pooling import Pooling
from headrace.config.server_args import Flags
from headrace.contract.multimodal import MultiModalSpec
from headrace.distributed import Mesh
from headrace.errors import StartupError
from headrace.models import (
    Checkpoint,
    Generative,
    Model,
    PoolingModel,
    declare_model,
    declare_pooling_model,
    fill_randomly,
    find_family,
    load_weights,
)
from headrace.models.lora.buffers import LoRACapacity, ModelLoRABuffers
from headrace.models.registry import adapt_checkpoint
from headrace.models.sharding import shard_model
from headrace.models.transformers_backend import TransformersModel
from headrace.ops import Ops, prepare_kernels, select_ops
from headrace.quoting import first_line
from headrace.runner.cuda_graphs import graph_shapes
from headrace.runner.lora import LoRAManager
from headrace.runner.memory import WHOLE_NODE, NodeShare, measure_memory, size
from headrace.runner.memory_plan import plan_limits
from headrace.runner.model_runner import ModelRunner
from headrace.runner.pipeline import PipelineRunner
from headrace.sampling import Processors
from headrace.speculative import DraftModel, declare_draft_model

ENCODER_WORKING_BYTES = 4 << 30  # left free for the activations of one image

Declared = tuple[Generative | PoolingModel, Callable[[], None]]
"""A model whose weights have no memory yet, and what loads them."""

logger = logging.getLogger(__name__)


def build_runner(
    flags: Flags, folder: Path, ops: Ops, processors: Processors, pooling: Pooling | None,
    mm_spec: MultiModalSpec | None, lora_capacity: LoRACapacity | None, mesh: Mesh, share: NodeShare,
) -> ModelRunner:  # fmt: skip
    config = read_config(folder, flags.json_model_override_args)
    if flags.enable_deterministic_inference and not ops.batch_invariant:
        raise StartupError(f"--enable-deterministic-inference is not supported by the {ops.name} kernels.")
    if pooling and (flags.speculative_algorithm or flags.logits_processors):
        raise StartupError("This model generates nothing, so it takes no drafts and no logits processors.")
    if uses_transformers_backend(flags, config):
        if mesh.parallel.ranks > 1:
            raise StartupError("This model runs on transformers' code, which cannot be sharded across ranks. Try --dp.")
        model, load = _declare_transformers(flags, folder, config, ops, pooling)
    else:
        model, load = _declare_native(flags, folder, config, ops, pooling, mm_spec, mesh)
    if model.encoder_only and not pooling:
        raise StartupError("The config asks for bidirectional attention, which needs a pooling model.")
    draft_model, draft_checkpoint = declare_draft_model(flags, model, folder, config, mesh)
    drafts = (flags.speculative_num_draft_tokens or 1) - 1
    memory = measure_memory(ops.device)
    if memory.shared_with_host or not flags.gpu_id_step:
        memory = memory._replace(free=memory.free // share.colocated_ranks, colocated_ranks=share.colocated_ranks)
    if mm_spec and not any(mesh.coords):
        memory = memory._replace(free=memory.free - min(ENCODER_WORKING_BYTES, memory.total // 16))
    adapters = ModelLoRABuffers(model, lora_capacity) if lora_capacity and isinstance(model, Model) else None
    if adapters:
        logger.info("Reserving %s for %d LoRA adapters of rank %d.", size(adapters.nbytes), *adapters.capacity[:2])
    capacity = plan_limits(flags, model, ops, drafts, memory, draft_model, adapters.nbytes if adapters else 0, mesh)
    load()
    if draft_model and mesh.coords.pp_rank == 0:
        _load("Loading the drafter", draft_model, draft_checkpoint, flags)

    runner_type = PipelineRunner if mesh.parallel.pp_size > 1 else ModelRunner
    runner = runner_type(
        model, capacity, draft_model=draft_model, processors=processors, counts_experts=flags.enable_metrics, mesh=mesh
    )
    if adapters:
        runner.adapters = LoRAManager(model, adapters, capacity.slots)
    if ops.captures_at_startup:
        shapes = []
        if model.capturable and not flags.disable_decode_cuda_graph:
            [layer_macs] = mesh.all_reduce_min([model.token_macs * mesh.parallel.pp_size // model.sizes.layers])
            shapes = graph_shapes(capacity, 1 if pooling else flags.cuda_graph_max_bs_decode, layer_macs)
        started = time.perf_counter()
        runner.warm_up(shapes)
        logger.info("Compiled kernels and captured %d graphs in %.1f s.", len(shapes), time.perf_counter() - started)
    return runner


def uses_transformers_backend(flags: Flags, config: dict[str, Any]) -> bool:
    return flags.model_impl == "transformers" or (flags.model_impl == "auto" and find_family(config) is None)


def _declare_transformers(
    flags: Flags, folder: Path, config: dict[str, Any], ops: Ops, pooling: Pooling | None
) -> Declared:
    model = TransformersModel(flags, folder, config, ops, pooling)
    return model, model.load


def _declare_native(
    flags: Flags,
    folder: Path,
    config: dict[str, Any],
    ops: Ops,
    pooling: Pooling | None,
    mm_spec: MultiModalSpec | None,
    mesh: Mesh,
) -> Declared:
    checkpoint = None if flags.load_format == "dummy" else Checkpoint(folder)
    sources = (config, ops, checkpoint, flags.quantization)
    model: Model
    if pooling:
        model = declare_pooling_model(*sources, pooling, mesh)
    else:
        model = declare_model(*sources, mesh, set() if checkpoint else _float32_names(folder, config))
    model = shard_model(replace(model, media=mm_spec), mesh)
    if expanded := [each for each in model.layer_matrices if each.expanded]:
        logger.warning(
            "%s of weights are kept dequantised, from %s on: parts of one fused GEMM differ in scheme or in act-order, "
            "or a layer with act-order is sharded row-wise.",
            *(size(sum(each.nbytes for each in expanded)), next(iter(expanded[0].shapes))),
        )
    return model, partial(_load, "Loading weights", model, checkpoint, flags)


def _float32_names(folder: Path, config: dict[str, Any]) -> set[str]:
    """A trainer starts the engine on dummy weights, and then sends those of the folder."""
    try:
        return adapt_checkpoint(config, Checkpoint(folder)).float32_names() if has_safetensors(folder) else set()
    except StartupError:  # they do not fit, which dummy weights allow
        return set()


def _load(description: str, model: Model | DraftModel, checkpoint: Checkpoint | None, flags: Flags) -> None:
    with _progress(description, model.weight_bytes, flags.log_format == "text") as advance:
        if checkpoint:
            load_weights(model, checkpoint, advance)
        else:
            fill_randomly(model, flags.random_seed or 0, advance)


def choose_ops(flags: Flags, config: dict[str, Any], share: NodeShare = WHOLE_NODE) -> Ops:
    """Call this on the thread that will run the steps, since it selects that thread's device."""
    device, dtype = _select_device(flags, share.rank), _select_dtype(flags, config)
    return select_ops(
        device,
        dtype,
        reference=flags.kernels == "reference",
        batch_invariant=flags.enable_deterministic_inference,
        colocated_ranks=share.colocated_ranks,
        cache_dtype=torch.float8_e4m3fn if flags.kv_cache_dtype == "fp8_e4m3" else None,
    )


def _select_device(flags: Flags, local_rank: int) -> torch.device:
    name = flags.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cpu":
            return torch.device("cpu")
        prepare_kernels(device)
        first = flags.base_gpu_id if device.index is None else device.index
        device = torch.device(device.type, first + local_rank * flags.gpu_id_step)
        name = str(device) if local_rank else name
        torch.empty(0, device=device)
        module = torch.get_device_module(device)
        if hasattr(module, "set_device"):
            module.set_device(device)
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises any of these, by the device
        raise StartupError(f"--device {name} cannot be used: {first_line(error)}") from None
    return device


def _select_dtype(flags: Flags, config: dict[str, Any]) -> torch.dtype:
    if flags.dtype == "auto":
        named = config.get("dtype") or config.get("torch_dtype") or "bfloat16"  # which cannot overflow
        return torch.bfloat16 if named == "bfloat16" or model_info(config).overflows_float16 else torch.float16
    dtype: torch.dtype = getattr(torch, flags.dtype)
    return dtype


@contextmanager
def _progress(description: str, total: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    columns = (description, BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn())
    shown = wanted and logger.isEnabledFor(logging.INFO)
    with Progress(*columns, console=Console(stderr=True), disable=not shown) as progress:
        yield partial(progress.advance, progress.add_task(description, total=total))
