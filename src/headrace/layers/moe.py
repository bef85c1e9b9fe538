"""A mixture of experts: a router, and one stack of gated MLPs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.distributed import Group, Mesh
from headrace.errors import StartupError
from headrace.layers.linear import Linear
from headrace.layers.mlp import MLP, GatedMLP
from headrace.layers.moe_dispatch import MoEDispatch
from headrace.layers.norm import RMSNorm
from headrace.layers.sharding import Shardable, ShardConstraint, stretch
from headrace.layers.weights import IdWeight, Scope
from headrace.ops import Batch, Experts, Gating, LoRAWeights, Routes, Routing, RoutingRule


class FeedForward(Shardable, Protocol):
    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        """Takes its input through the norm. Adds its output to the residual stream, or else returns it."""


class Router:
    def __init__(
        self, scope: Scope, name: str, experts: int, hidden: int, rule: RoutingRule, *, bias: bool = False,
        correction: str | None = None, table: tuple[str, int] | None = None,
    ) -> None:  # fmt: skip
        """`name` is its product's. `correction` sways the choice, or else a `table` of so many tokens makes it."""
        group = experts // rule.groups
        if experts % rule.groups or not rule.kept_groups <= rule.groups or group < rule.group_top:
            raise StartupError(
                f"{experts} experts cannot form {rule.groups} groups that {rule.kept_groups} are kept of."
            )
        if rule.top_k > rule.kept_groups * group:
            raise StartupError(f"A token cannot go to {rule.top_k} of {rule.kept_groups * group} experts.")
        self.rule = rule
        self.experts = experts
        self.product = Linear(scope.unrounded.fixed, {name: experts}, hidden, bias)
        self.correction = scope.vector({correction: experts}, torch.float32) if correction else None
        self.table = scope.declare(IdWeight(scope, *table, rule.top_k, experts)) if table else None

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> Routes:
        """Columns of `ids` past the top k are for shared experts."""
        product, shared = self.product, ids.shape[1] - self.rule.top_k
        correction, table = (each.value if each else None for each in (self.correction, self.table))
        routing = Routing(self.rule._replace(shared=shared), correction, table)
        return product.ops.route(
            x, product.weight.value, product.bias.value if product.bias else None, routing, batch, ids
        )


class SharedExperts(NamedTuple):
    """An MLP that every token goes through."""

    name: str
    inner: int


class ExpertStack:
    """Each token meets `used` of the experts."""

    def __init__(
        self, scope: Scope, names: list[str], hidden: int, inner: int, used: int, bias: bool, gating: Gating
    ) -> None:
        def parts(kind: str, projections: dict[str, int]) -> dict[str, int]:
            return {f"{name}.{projection}.{kind}": rows for name in names for projection, rows in projections.items()}

        gate_up, down = {"gate_proj": inner, "up_proj": inner}, {"down_proj": hidden}
        self.ops = scope.ops
        self.gate_up = scope.matrix(parts("weight", gate_up), hidden, len(names), used)
        self.down = scope.matrix(parts("weight", down), inner, len(names), used)
        self.gate_up.adaptable = self.down.adaptable = scope.adapts
        self._biases = [scope.vector(parts("bias", each)) for each in (gate_up, down) if bias]
        self._gating = gating

    def keep_units(self, shards: Group) -> None:
        """Its output is then this rank's part of a sum."""
        self._keep(range(self.down.stacked), shards.share(self.down.inputs))

    def apply(self, x: Tensor, routes: Routes, places: Tensor | None, residual: Tensor | None = None) -> Tensor:
        """`places` are those of the tokens' adapters."""
        residual = x.new_zeros(x.shape) if residual is None else residual
        gate_up_bias, down_bias = [each.value if each.rows else None for each in self._biases] or (None, None)
        stacks = (self.gate_up.value, self.down.value, gate_up_bias, down_bias)
        self.ops.experts(x, routes, Experts(*stacks, self._gating, *self._corrections(routes, places)), residual)
        return residual

    def _keep(self, experts: range, units: range) -> None:
        inner, outputs = self.down.inputs, [stretch(experts, self.down.outputs)]
        gated = [stretch(units, 1, half * inner) for half in stretch(experts, 2)]
        self.gate_up.keep_stack(gated, len(experts))
        self.down.keep_stack(outputs, len(experts))
        self.down.keep_columns(units)
        for bias, runs in zip(self._biases, (gated, [] if units.start else outputs), strict=False):
            bias.keep_rows(runs)

    def _places(self) -> Tensor | None:
        either = self.gate_up.factors or self.down.factors
        return either.token_places() if either and either.active else None

    def _corrections(self, routes: Routes, places: Tensor | None) -> tuple[LoRAWeights | None, LoRAWeights | None]:
        first, second = self.gate_up.factors, self.down.factors
        if places is None or not (either := first or second):
            return None, None
        assignment = either.assign_routes(routes.ids, places)
        return first.correction(assignment) if first else None, second.correction(assignment) if second else None


class LoneExpert(ExpertStack):
    """An MLP with a gating that only the experts' kernels have."""

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        routes = Routes(x.new_zeros(len(x), 1, dtype=torch.int32), x.new_ones(len(x), 1, dtype=torch.float32))
        return self.apply(norm(x) if norm else x, routes, self._places(), residual)


class MoE(ExpertStack):
    """`names` are the routed experts'. Any further ones that the router scores pass their input through."""

    chosen: Tensor  # [tokens, `routes`] int32, of the last pass; the runner provides it

    def __init__(
        self,
        scope: Scope,
        router: Router,
        names: list[str],
        inner: int,
        *,
        shared: "SharedExperts | MoE | None" = None,
        bias: bool = False,
        gating: Gating | None = None,
    ) -> None:
        self.router = router
        hidden = router.product.weight.inputs
        self.routes = router.rule.top_k  # of a token
        self.beside: MLP | LoneExpert | MoE | None = None
        self._dispatch: MoEDispatch | None = None
        self._shards: Group | None = None
        stays = scope.mesh.spreads_experts  # a shared expert is then no part of the stack
        if not isinstance(shared, SharedExperts):
            self.beside = shared
        elif shared.inner == inner and not stays and _stored_alike(scope, shared.name, names[0], inner, hidden):
            names, self.routes = [*names, shared.name], self.routes + 1
        elif gating:
            self.beside = LoneExpert(scope, [shared.name], hidden, shared.inner, 1, bias, gating)
        else:
            self.beside = GatedMLP(scope / shared.name, hidden, shared.inner)
        super().__init__(scope, names, hidden, inner, min(self.routes, len(names)), bias, gating or Gating())

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        beside = self.beside and (self.beside.down.weight if isinstance(self.beside, MLP) else self.beside.down)
        return [
            ShardConstraint(min(self.down.stacked, self.router.experts), "experts", "expert_parts"),
            ShardConstraint(self.down.inputs, "units of an expert", "expert_shards"),
            *([ShardConstraint(beside.inputs, "units of the shared experts")] if beside else []),
        ]

    def shard(self, mesh: Mesh) -> None:
        experts, scored = self.down.stacked, self.router.experts
        self._keep(mesh.own_experts(experts, mesh.place.attn_dp_rank), mesh.own_expert_units(self.down.inputs))
        if mesh.spreads_experts or scored > experts:
            self._dispatch = MoEDispatch(mesh, experts, scored, self.ops.device)
        self._shards = mesh.shards
        if self.beside and mesh.shards:
            self.beside.keep_units(mesh.shards)

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        x = norm(x) if norm else x
        routed = (x, self.router(x, batch, self.chosen[: len(x)]), self._places())
        divided = self._dispatch or self._shards
        total = (
            self._dispatch(*routed, self.apply)
            if self._dispatch
            else self.apply(*routed, None if divided else residual)
        )
        if self.beside:
            self.beside(x, None, total, batch)
        if self._shards:
            self._shards.sum(total)
        return residual.add_(total) if divided and residual is not None else total


def _stored_alike(scope: Scope, one: str, other: str, inner: int, hidden: int) -> bool:
    """Quantisers often leave shared experts alone, and a stack has one encoding."""

    def schemes(name: str) -> list[object]:
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        found = (
            scope.quant_config.find(f"{scope.prefix}{name}.{part}.weight", *shape) for part, shape in shapes.items()
        )
        return [packed_weight and packed_weight.scheme for packed_weight in found]

    return schemes(one) == schemes(other)
