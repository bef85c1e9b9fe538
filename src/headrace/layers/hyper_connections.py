"""Hyper-connections: several residual streams, which each block reads and writes by weights that the token sets."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.layers.weights import Scope
from headrace.ops import Collapsed, Mixing


class StreamShape(NamedTuple):
    streams: int
    width: int
    norm_eps: float
    eps: float
    rounds: int


class Collapse:
    """Joins the streams into one."""

    sets = 1  # of logits

    def __init__(self, scope: Scope, shape: StreamShape) -> None:
        self.ops = scope.ops
        self._shape = shape
        logits = sum((shape.streams, shape.streams, shape.streams**2)[: self.sets])
        self._product = scope.unrounded.matrix({"fn": logits}, shape.streams * shape.width)
        self._scales = scope.vector({"scale": self.sets}, torch.float32)
        self._bias = scope.vector({"base": logits}, torch.float32)

    def collapse(self, streams: Tensor) -> Collapsed:
        mixing = Mixing(self._shape.streams, self._scales.value, self._bias.value, *self._shape[2:])
        return self.ops.hyper_connections_pre(streams, self._product.value, mixing)


class HyperConnection(Collapse):
    sets = 3

    def around(self, block: Callable[[Tensor, Tensor], object], streams: Tensor) -> None:
        """`block` takes its input, and what to add its output to."""
        x, output, shares = self.collapse(streams)
        block(x, output)
        self.ops.hyper_connections_post(streams, output, shares)
