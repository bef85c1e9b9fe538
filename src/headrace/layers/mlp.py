"""Dense MLPs."""

from collections.abc import Sequence

from torch import Tensor

from headrace.distributed import Group, Mesh
from headrace.layers.linear import Linear
from headrace.layers.norm import RMSNorm
from headrace.layers.sharding import ShardConstraint, stretch
from headrace.layers.weights import Scope
from headrace.ops import Activation, Batch


class MLP:
    """If `gated`, `up` is the fused gate_proj and up_proj, in that order."""

    def __init__(self, up: Linear, down: Linear, activation: Activation, gated: bool = False) -> None:
        self.up = up
        self.down = down
        self._activation = activation
        self._gated = gated

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        return [ShardConstraint(self.down.weight.inputs, "units of an MLP", "dense_tp_size")]

    def shard(self, mesh: Mesh) -> None:
        if mesh.attn_tp_group and not mesh.whole_mlps:
            self.shard_intermediate(mesh.attn_tp_group)
            self.down.reduce_group = mesh.attn_tp_group

    def shard_intermediate(self, tp_group: Group) -> None:
        """Shards the intermediate dimension. The output is then a partial sum."""
        inner = self.down.weight.inputs
        own = tp_group.share(inner)
        self.up.shard_columnwise([stretch(own, 1, half * inner) for half in range(1 + self._gated)])
        self.down.shard_rowwise(own, None)

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        return self.down(self.up(x, norm=norm, activation=self._activation, gated=self._gated), residual=residual)


class GatedMLP(MLP):
    def __init__(
        self, scope: Scope, hidden: int, inner: int, bias: bool = False, activation: Activation = Activation.SILU
    ) -> None:
        up = Linear(scope, {"gate_proj": inner, "up_proj": inner}, hidden, bias)
        super().__init__(up, Linear(scope, {"down_proj": hidden}, inner, bias), activation, gated=True)
