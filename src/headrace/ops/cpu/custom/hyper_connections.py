"""Hyper-connections, by `kernels/hyper_connections.c`."""

from typing import TYPE_CHECKING

from torch import Tensor

from headrace.ops.cpu.arguments import rows_of, streams_of
from headrace.ops.custom.hyper_connections import Collapsed, HyperConnectionOps, Mixing
from headrace.ops.types import Matrix

if TYPE_CHECKING:
    from headrace.ops.cpu.ops import CpuOps


class CpuHyperConnectionOps(HyperConnectionOps):
    ops: "CpuOps"

    def pre(self, streams: Tensor, matrix: Matrix, mixing: Mixing) -> Collapsed:
        logits, (count, scales, bias, norm_eps, eps, rounds) = self.ops.linear(streams, matrix), mixing
        width = streams.shape[1] // count
        x, blank, shares = (self.ops.empty(len(streams), each) for each in (width, width, count + count * count))
        self.ops.call(
            "hyper_connections_pre", *streams_of(streams, width, shares), *rows_of(x), *rows_of(blank),
            *rows_of(logits), matrix.outputs, scales, bias, float(norm_eps), float(eps), rounds,
        )  # fmt: skip
        return Collapsed(x, blank, shares)

    def post(self, streams: Tensor, output: Tensor, shares: Tensor) -> None:
        self.ops.call("hyper_connections_post", *streams_of(streams, output.shape[1], shares), *rows_of(output))
