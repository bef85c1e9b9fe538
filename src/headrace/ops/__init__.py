"""The kernels: one `Ops` interface, and three backends behind it: `reference`, `cpu` and `cuda`."""

import importlib
import logging
import threading
from contextlib import suppress

import torch

from headrace.ops.activation import Activation
from headrace.ops.interface import MANY_TOKENS, NO_TOKEN, Ops
from headrace.ops.moe_types import Gating, Routes, Routing, RoutingRule, Scoring
from headrace.ops.quant import QuantDtype, Quantized, QuantScheme, quantize
from headrace.ops.reference import ReferenceOps
from headrace.ops.timing import best_time
from headrace.ops.types import (
    NO_SCORE_MOD,
    RANK_MULTIPLE,
    Batch,
    CrossAttnMetadata,
    Experts,
    HeadNorm,
    LoRAMapping,
    LoRAWeights,
    Matrix,
    MultiModalInputs,
    Norm,
    PagedCache,
    Qkv,
    RopeCache,
    SamplerTable,
    ScoreMod,
    SharedPrefixes,
)

__all__ = [
    "MANY_TOKENS",
    "NO_SCORE_MOD",
    "NO_TOKEN",
    "RANK_MULTIPLE",
    "Activation",
    "Batch",
    "CrossAttnMetadata",
    "Experts",
    "Gating",
    "HeadNorm",
    "LoRAMapping",
    "LoRAWeights",
    "Matrix",
    "MultiModalInputs",
    "Norm",
    "Ops",
    "PagedCache",
    "Qkv",
    "QuantDtype",
    "QuantScheme",
    "Quantized",
    "RopeCache",
    "Routes",
    "Routing",
    "RoutingRule",
    "SamplerTable",
    "ScoreMod",
    "Scoring",
    "SharedPrefixes",
    "best_time",
    "prepare_kernels",
    "quantize",
    "select_ops",
]

logger = logging.getLogger(__name__)


def prepare_kernels(device: torch.device) -> None:
    """Triton hashes its own binaries before its first launch. That half second can pass while the device is opened."""

    def prepare() -> None:
        with suppress(ImportError, AttributeError):
            importlib.import_module("triton").runtime.cache.triton_key()

    if device.type == "cuda":
        threading.Thread(target=prepare, name="headrace-prepare", daemon=True).start()


def select_ops(
    device: torch.device,
    dtype: torch.dtype,
    reference: bool = False,
    batch_invariant: bool = False,
    colocated_ranks: int = 1,
    cache_dtype: torch.dtype | None = None,
) -> Ops:
    """The fastest kernels that can run on `device`. Batch invariance is optional only on a GPU."""
    if device.type == "cuda" and not reference:
        try:
            from headrace.ops.cuda import CudaOps
        except ImportError as error:
            logger.warning("Running on plain torch, which is much slower: Triton is missing (%s).", error)
        else:
            return CudaOps(device, dtype, batch_invariant, cache_dtype=cache_dtype)
    if device.type == "cpu" and not reference:
        from headrace.ops.cpu import BuildError, CpuOps

        try:
            return CpuOps(dtype, colocated_ranks=colocated_ranks, cache_dtype=cache_dtype)
        except BuildError as error:
            logger.warning("Running on plain torch, which is several times slower: %s", error)
    return ReferenceOps(device, dtype, colocated_ranks, cache_dtype)
