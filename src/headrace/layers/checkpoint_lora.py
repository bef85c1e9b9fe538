"""LoRA adapters that are part of a checkpoint. Unlike those of `lora.py`, they load like any other weights."""

from collections.abc import Mapping

from torch import Tensor

from headrace.distributed import Mesh
from headrace.layers.linear import Linear
from headrace.layers.weights import Scope


class CheckpointLoRA:
    """A projection with its adapters. Every token runs every adapter, so a CUDA graph can capture the pass."""

    shard_constraints = ()

    def __init__(self, scope: Scope, base: Linear, ranks: Mapping[str, int]) -> None:
        """`ranks` maps each adapter's name to its rank."""
        inputs, outputs = base.weight.inputs, base.weight.outputs
        down, up = scope.plain.fixed / "lora_A", scope.plain.fixed / "lora_B"
        self._base = base
        self._adapters = [
            (Linear(down, {name: rank}, inputs), Linear(up, {name: outputs}, rank)) for name, rank in ranks.items()
        ]

    def shard(self, mesh: Mesh) -> None:
        """Follows the base projection, which has one part and is already sharded."""
        rows, columns = self._base.weight.shard_slice(next(iter(self._base.weight.own_rows)))
        for down, up in self._adapters:
            up.shard_columnwise(rows)
            if columns:
                down.shard_rowwise(columns, self._base.reduce_group)

    def __call__(self, x: Tensor, scales: Tensor, residual: Tensor | None = None) -> Tensor:
        """`scales` is [T, adapters]: each token's scale for each adapter."""
        output = self._base(x, residual=residual)
        for (down, up), scale in zip(self._adapters, scales.split(1, dim=1), strict=True):
            up(down(x).mul_(scale), residual=output)
        return output
