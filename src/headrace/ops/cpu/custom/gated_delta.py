"""Gated DeltaNet, by `kernels/gated_delta.c`."""

from typing import TYPE_CHECKING

from torch import Tensor

from headrace.ops.cpu.arguments import batch_of, cache_of, heads_of, rows_of
from headrace.ops.custom.gated_delta import DeltaRule, GatedDeltaOps
from headrace.ops.types import Batch, PagedCache

if TYPE_CHECKING:
    from headrace.ops.cpu.ops import CpuOps


class CpuGatedDeltaOps(GatedDeltaOps):
    ops: "CpuOps"

    def gated_delta_rule(
        self, inputs: Tensor, gates: Tensor, rule: DeltaRule, cache: PagedCache, batch: Batch
    ) -> Tensor:
        output = self.ops.empty(len(inputs), len(rule.bias) * rule.value_size)
        self.ops.call(
            "gated_delta_rule",
            output=rows_of(output),
            inputs=heads_of(inputs),
            gates=heads_of(gates),
            conv_width=len(rule.conv_weight),
            **rule._asdict(),
            states=cache.states,
            cache=cache_of(cache),
            batch=batch_of(batch),
        )
        return output
