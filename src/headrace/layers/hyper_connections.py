"""Hyper-connections (DeepSeek-V4's mHC): parallel residual streams, read and written with per-token weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.layers.weights import Scope
from headrace.ops.custom.hyper_connections import Collapsed, HyperConnectionOps, Mixing


class HyperConnectionShape(NamedTuple):
    hc_mult: int  # the number of residual streams
    width: int
    norm_eps: float
    eps: float
    sinkhorn_iters: int


class HyperHead:
    """Reduces the residual streams to one, as `hc_head` does before the final norm."""

    logit_sets = 1  # of mixing logits: pre, and in a `HyperConnection` also post and residual

    def __init__(self, scope: Scope, shape: HyperConnectionShape) -> None:
        self._ops = scope.ops.custom(HyperConnectionOps)
        self._shape = shape
        logits = sum((shape.hc_mult, shape.hc_mult, shape.hc_mult**2)[: self.logit_sets])
        self._weight = scope.unrounded.matrix({"fn": logits}, shape.hc_mult * shape.width)
        self._scales = scope.vector({"scale": self.logit_sets}, torch.float32)
        self._bias = scope.vector({"base": logits}, torch.float32)

    def reduce(self, residual: Tensor) -> Collapsed:
        mixing = Mixing(self._shape.hc_mult, self._scales.value, self._bias.value, *self._shape[2:])
        return self._ops.pre(residual, self._weight.value, mixing)


class HyperConnection(HyperHead):
    logit_sets = 3

    def run_block(self, block: Callable[[Tensor, Tensor], object], residual: Tensor) -> None:
        """Runs `block` and updates the `residual` streams in place. `block` takes its input and a tensor to add to."""
        x, output, mix_weights = self.reduce(residual)
        block(x, output)
        self._ops.post(residual, output, mix_weights)
