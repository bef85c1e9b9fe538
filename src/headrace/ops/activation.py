"""Activation functions that a GEMM's epilogue can apply."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4
    RELU = 5
    RELU_SQUARED = 6
    TANH = 7

    def apply(self, x: Tensor) -> Tensor:
        return _FUNCTIONS[self](x)


_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.RELU: torch.relu,
    Activation.RELU_SQUARED: lambda x: x.relu().square(),
    Activation.TANH: torch.tanh,
}
