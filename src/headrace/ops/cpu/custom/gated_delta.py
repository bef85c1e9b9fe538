"""Gated DeltaNet, by `kernels/gated_delta.c`."""

from typing import TYPE_CHECKING

from torch import Tensor

from headrace.ops.cpu.arguments import heads_of, paging_of, rows_of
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
            "gated_delta_rule", *rows_of(output), *heads_of(inputs), *heads_of(gates), len(rule.conv_weight), *rule,
            cache.states, *paging_of(cache, batch),
        )  # fmt: skip
        return output
