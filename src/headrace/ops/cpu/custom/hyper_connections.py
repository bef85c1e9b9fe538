"""Hyper-connections, by `kernels/hyper_connections.c`."""

from typing import TYPE_CHECKING

from torch import Tensor

from headrace.ops.cpu.arguments import rows_of
from headrace.ops.cpu.structs import Fields
from headrace.ops.custom.hyper_connections import Collapsed, HyperConnectionOps, Mixing
from headrace.ops.types import Matrix

if TYPE_CHECKING:
    from headrace.ops.cpu.ops import CpuOps


class CpuHyperConnectionOps(HyperConnectionOps):
    ops: "CpuOps"

    def pre(self, streams: Tensor, matrix: Matrix, mixing: Mixing) -> Collapsed:
        logits, count = self.ops.linear(streams, matrix), mixing.streams
        width = streams.shape[1] // count
        x, blank, shares = (self.ops.empty(len(streams), each) for each in (width, width, count + count * count))
        self.ops.call(
            "hyper_connections_pre",
            of=_streams_of(streams, width, shares),
            x=rows_of(x),
            blank=rows_of(blank),
            logits=rows_of(logits),
            logit_count=matrix.outputs,
            scales=mixing.scales,
            bias=mixing.bias,
            norm_eps=mixing.norm_eps,
            eps=mixing.eps,
            rounds=mixing.rounds,
        )
        return Collapsed(x, blank, shares)

    def post(self, streams: Tensor, output: Tensor, shares: Tensor) -> None:
        self.ops.call(
            "hyper_connections_post", of=_streams_of(streams, output.shape[1], shares), output=rows_of(output)
        )


def _streams_of(streams: Tensor, width: int, shares: Tensor) -> Fields:
    tokens, count = len(streams), streams.shape[1] // width
    return {"tokens": tokens, "width": width, "count": count, "streams": rows_of(streams), "shares": rows_of(shares)}
