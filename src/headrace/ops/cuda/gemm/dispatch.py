"""Chooses the GEMM kernel for a linear layer: the first in the list that supports the call."""

from typing import Protocol

from torch import Tensor

from headrace.ops.cuda.gemm.backends import cublas, gated, gemv, matmul, wgmma
from headrace.ops.cuda.gemm.call import GemmCall


class GemmBackend(Protocol):
    def supports(self, call: GemmCall) -> bool: ...

    def run(self, call: GemmCall) -> Tensor: ...


BACKENDS: tuple[GemmBackend, ...] = (gemv, wgmma, gated, cublas, matmul)


def linear(call: GemmCall) -> Tensor:
    return next(backend for backend in BACKENDS if backend.supports(call)).run(call)
