"""A linear layer, with its LoRA and its sharding."""

from collections.abc import Sequence

from torch import Tensor

from headrace.distributed import Group
from headrace.layers.norm import RMSNorm
from headrace.layers.weights import Scope
from headrace.ops import Activation


class Linear:
    """Projections of one input, fused into one GEMM. `parts` maps each one's name to its number of outputs."""

    def __init__(self, scope: Scope, parts: dict[str, int], inputs: int, bias: bool = False) -> None:
        self.ops = scope.ops
        self.weight = scope.matrix({f"{name}.weight": outputs for name, outputs in parts.items()}, inputs)
        self.weight.adaptable = scope.adapts
        self.bias = scope.vector({f"{name}.bias": outputs for name, outputs in parts.items()}) if bias else None
        self.reduce_group: Group | None = None  # row-parallel: the ranks that all-reduce the output

    def shard_columnwise(self, runs: Sequence[range]) -> None:
        """Column-parallel sharding: keeps those ranges of outputs."""
        for weight in filter(None, (self.weight, self.bias)):
            weight.keep_rows(runs)

    def shard_rowwise(self, run: range, reduce_group: Group | None) -> None:
        """Row-parallel sharding. Without a `reduce_group`, the caller must all-reduce the output."""
        self.weight.keep_columns(run)
        self.reduce_group = reduce_group
        if self.bias and run.start:
            self.bias.keep_rows([])
            self.bias = None

    def __call__(
        self, x: Tensor, *, norm: RMSNorm | None = None, activation: Activation = Activation.NONE, gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """The keywords are those of `Ops.linear`."""
        if self.reduce_group:
            return self.reduce_group.all_reduce(self._forward(x, norm, activation, gated, None), residual)
        return self._forward(x, norm, activation, gated, residual)

    def _forward(
        self, x: Tensor, norm: RMSNorm | None, activation: Activation, gated: bool, residual: Tensor | None
    ) -> Tensor:
        buffers = self.weight.lora_buffers
        if not (buffers and buffers.active):
            return self._gemm(x, norm, activation, gated, residual)
        lora = buffers.lora_weights()
        x = norm(x) if norm else x
        output = self._gemm(x, None, Activation.NONE, False, residual)
        return self.ops.add_lora(output, x, lora, activation, gated)

    def _gemm(
        self, x: Tensor, norm: RMSNorm | None, activation: Activation, gated: bool, residual: Tensor | None
    ) -> Tensor:
        bias = self.bias.value if self.bias else None
        if self.weight.order is not None:
            x, norm = (norm(x) if norm else x).index_select(1, self.weight.order), None
        return self.ops.linear(
            x,
            self.weight.value,
            bias,
            norm=norm.value if norm else None,
            activation=activation,
            gated=gated,
            residual=residual,
        )
