"""Adapters that are a part of a checkpoint. Unlike those of `adapters.py`, they load like any other weights."""

from collections.abc import Mapping

from torch import Tensor

from headrace.distributed import Mesh
from headrace.layers.linear import Linear
from headrace.layers.weights import Scope


class CheckpointLoRA:
    """A projection, and adapters that correct it. All tokens go through all of them, so a pass can be recorded."""

    shard_constraints = ()

    def __init__(self, scope: Scope, base: Linear, ranks: Mapping[str, int]) -> None:
        """`ranks` is by the adapter's name."""
        inputs, outputs = base.weight.inputs, base.weight.outputs
        down, up = scope.plain.fixed / "lora_A", scope.plain.fixed / "lora_B"
        self._base = base
        self._adapters = [
            (Linear(down, {name: rank}, inputs), Linear(up, {name: outputs}, rank)) for name, rank in ranks.items()
        ]

    def shard(self, mesh: Mesh) -> None:
        """As its projection, which has one part, has been divided."""
        rows, columns = self._base.weight.cut(next(iter(self._base.weight.held)))
        for down, up in self._adapters:
            up.shard_columnwise(rows)
            if columns:
                down.shard_rowwise(columns, self._base.reduce_group)

    def __call__(self, x: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        """`shares` is [T, adapters]: what each token takes of each correction."""
        output = self._base(x, residual=residual)
        for (down, up), share in zip(self._adapters, shares.split(1, dim=1), strict=True):
            up(down(x).mul_(share), residual=output)
        return output
