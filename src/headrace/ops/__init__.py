"""One signature for each op, and three sets of kernels behind it: `reference`, `cpu` and `cuda`."""

import importlib
import logging
import threading
from contextlib import suppress

import torch

from headrace.ops.activation import Activation
from headrace.ops.delta import DeltaRule
from headrace.ops.encoding import Code, Encoding, Quantized, quantize
from headrace.ops.interface import MANY_TOKENS, NO_TOKEN, Ops
from headrace.ops.operands import (
    RANK_MULTIPLE,
    UNSHAPED,
    Assignment,
    Batch,
    Collapsed,
    Compression,
    Correction,
    Experts,
    HeadNorm,
    Matrix,
    Mixing,
    Norm,
    PagedCache,
    Qkv,
    Rotation,
    SamplerTable,
    Shaping,
    SharedPrefixes,
    Spliced,
)
from headrace.ops.reference import ReferenceOps
from headrace.ops.routing import Gating, Routes, Routing, RoutingRule, Scoring
from headrace.ops.timing import best_time

__all__ = [
    "MANY_TOKENS",
    "NO_TOKEN",
    "RANK_MULTIPLE",
    "UNSHAPED",
    "Activation",
    "Assignment",
    "Batch",
    "Code",
    "Collapsed",
    "Compression",
    "Correction",
    "DeltaRule",
    "Encoding",
    "Experts",
    "Gating",
    "HeadNorm",
    "Matrix",
    "Mixing",
    "Norm",
    "Ops",
    "PagedCache",
    "Qkv",
    "Quantized",
    "Rotation",
    "Routes",
    "Routing",
    "RoutingRule",
    "SamplerTable",
    "Scoring",
    "Shaping",
    "SharedPrefixes",
    "Spliced",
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
    device: torch.device, dtype: torch.dtype, reference: bool = False, batch_invariant: bool = False, sharers: int = 1
) -> Ops:
    """The fastest kernels that this machine can run on `device`. Only a GPU's have a choice about batch invariance."""
    if device.type == "cuda" and not reference:
        try:
            from headrace.ops.cuda import CudaOps
        except ImportError as error:
            logger.warning("Running on plain torch, which is much slower: Triton is missing (%s).", error)
        else:
            return CudaOps(device, dtype, batch_invariant)
    if device.type == "cpu" and not reference:
        from headrace.ops.cpu import BuildError, CpuOps

        try:
            return CpuOps(dtype, sharers=sharers)
        except BuildError as error:
            logger.warning("Running on plain torch, which is several times slower: %s", error)
    return ReferenceOps(device, dtype, sharers)
