"""Where GPU kernels are chosen. In each list, the first backend that supports a call runs it.

A new kernel is a module with `supports` and `run`, and a row here. Each list ends in Triton, which takes every call.
A backend that also has `key` and `candidates` gets its configs from the tuning table (see `tune.py`).
"""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from headrace.ops.cuda.attention.backends import (
    fp8_decode,
    triton_cascade,
    triton_decode,
    triton_prefill,
    wgmma_prefill,
)
from headrace.ops.cuda.attention.call import AttentionCall
from headrace.ops.cuda.gemm.backends import cublas, gated, gemv, matmul, wgmma
from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.moe.backends import triton_gemv, triton_grouped, wgmma_grouped
from headrace.ops.cuda.moe.call import GroupedGemmCall

Call = TypeVar("Call", contravariant=True)
Result = TypeVar("Result", covariant=True)


class Backend(Protocol[Call, Result]):
    def supports(self, call: Call) -> bool: ...

    def run(self, call: Call) -> Result: ...


GEMM: Sequence[Backend[GemmCall, Tensor]] = (gemv, wgmma, gated, cublas, matmul)
MOE: Sequence[Backend[GroupedGemmCall, None]] = (triton_gemv, wgmma_grouped, triton_grouped)
CASCADE_ATTENTION: Sequence[Backend[AttentionCall, None]] = (triton_cascade,)
DECODE_ATTENTION: Sequence[Backend[AttentionCall, None]] = (fp8_decode, triton_decode)
PREFILL_ATTENTION: Sequence[Backend[AttentionCall, None]] = (wgmma_prefill, triton_prefill)


def choose(backends: Sequence[Backend[Call, Result]], call: Call) -> Backend[Call, Result]:
    return next(backend for backend in backends if backend.supports(call))


def linear(call: GemmCall) -> Tensor:
    return choose(GEMM, call).run(call)


def grouped_gemm(call: GroupedGemmCall) -> None:
    choose(MOE, call).run(call)


def attend(call: AttentionCall) -> Tensor:
    if call.shared:
        choose(CASCADE_ATTENTION, call).run(call)
    choose(DECODE_ATTENTION, call).run(call)
    if call.batch.widest * call.heads.group > call.short_queries:
        choose(PREFILL_ATTENTION, call).run(call)
    return call.output
