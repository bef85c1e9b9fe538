"""One of a MoE layer's two grouped GEMMs, as every MoE backend takes it."""

from typing import NamedTuple

from torch import Tensor

from headrace.ops.cuda.gemm.matmul import Epilogue
from headrace.ops.cuda.gpu import Gpu
from headrace.ops.cuda.lora import add_lora
from headrace.ops.cuda.moe.topk import SortedPairs
from headrace.ops.moe_types import Gating, Routes
from headrace.ops.types import Experts, LoRAWeights, Matrix


class GroupedGemmCall(NamedTuple):
    """`output` has a row for each token-expert pair. The first GEMM has `gating`, and a row of `x` for each token."""

    gpu: Gpu
    batch_invariant: bool
    routes: Routes
    pairs: SortedPairs
    output: Tensor
    x: Tensor
    stack: Matrix
    bias: Tensor | None
    gating: Gating | None
    lora: LoRAWeights | None

    def lora_delta(self) -> Tensor | None:
        """What LoRA adds to each pair's output. It comes first, since the gating is fused."""
        if self.lora is None:
            return None
        delta = self.x.new_zeros(len(self.output), self.stack.outputs)
        return add_lora(self.gpu, self.batch_invariant, delta, self.x, self.lora, Epilogue())


def gate_up_and_down(
    gpu: Gpu, batch_invariant: bool, x: Tensor, routes: Routes, experts: Experts
) -> tuple[GroupedGemmCall, GroupedGemmCall]:
    gated, outputs = (x.new_empty(routes.ids.numel(), width) for width in (experts.down.inputs, x.shape[1]))
    gating = experts.gating._replace(activation=int(experts.gating.activation))  # type: ignore[arg-type]
    common = (gpu, batch_invariant, routes, SortedPairs(gpu, routes.ids, experts.down.stacked))
    return (
        GroupedGemmCall(*common, gated, x, experts.gate_up, experts.gate_up_bias, gating, experts.gate_up_lora),
        GroupedGemmCall(*common, outputs, gated, experts.down, experts.down_bias, None, experts.down_lora),
    )
