"""Mixture of experts (MoE): the router, the stacked expert weights and shared experts."""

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
        """Applies `norm` to the input. Adds the output to `residual` in place, or without one returns it."""


class MoERouter:
    def __init__(
        self, scope: Scope, name: str, experts: int, hidden: int, rule: RoutingRule, *, bias: bool = False,
        correction_bias: str | None = None, table: tuple[str, int] | None = None,
    ) -> None:  # fmt: skip
        """`name` is the gate's. `correction_bias` names a bias on the scores that affects only the top-k choice.

        With a `table`, given as (name, vocabulary size), token ids choose the experts instead (hash routing).
        """
        group = experts // rule.groups
        if experts % rule.groups or not rule.kept_groups <= rule.groups or group < rule.group_top:
            raise StartupError(
                f"{experts} experts cannot form {rule.groups} groups, of which {rule.kept_groups} are kept."
            )
        if rule.top_k > rule.kept_groups * group:
            raise StartupError(f"A token cannot be routed to {rule.top_k} of {rule.kept_groups * group} experts.")
        self.rule = rule
        self.experts = experts
        self.gate = Linear(scope.unrounded.fixed, {name: experts}, hidden, bias)
        self.correction_bias = scope.vector({correction_bias: experts}, torch.float32) if correction_bias else None
        self.table = scope.declare(IdWeight(scope, *table, rule.top_k, experts)) if table else None

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> Routes:
        """Columns of `ids` past the top k are for shared experts."""
        gate, shared = self.gate, ids.shape[1] - self.rule.top_k
        correction_bias, table = (each.value if each else None for each in (self.correction_bias, self.table))
        routing = Routing(self.rule._replace(shared=shared), correction_bias, table)
        return gate.ops.route(x, gate.weight.value, gate.bias.value if gate.bias else None, routing, batch, ids)


class SharedExperts(NamedTuple):
    """The name and intermediate size of an MLP that every token goes through."""

    name: str
    inner: int


class ExpertStack:
    """The stacked weights of gated MLPs, run as a fused MoE. Each token is routed to `used` of them."""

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

    def shard_intermediate(self, tp_group: Group) -> None:
        """Shards the intermediate dimension. The output is then a partial sum."""
        self._shard_weights(range(self.down.stacked), tp_group.share(self.down.inputs))

    def apply(self, x: Tensor, routes: Routes, lora_slots: Tensor | None, residual: Tensor | None = None) -> Tensor:
        """`lora_slots` holds each token's LoRA slot."""
        residual = x.new_zeros(x.shape) if residual is None else residual
        gate_up_bias, down_bias = [each.value if each.rows else None for each in self._biases] or (None, None)
        stacks = (self.gate_up.value, self.down.value, gate_up_bias, down_bias)
        self.ops.experts(x, routes, Experts(*stacks, self._gating, *self._lora_weights(routes, lora_slots)), residual)
        return residual

    def _shard_weights(self, experts: range, units: range) -> None:
        inner, outputs = self.down.inputs, [stretch(experts, self.down.outputs)]
        gated = [stretch(units, 1, half * inner) for half in stretch(experts, 2)]
        self.gate_up.keep_stack(gated, len(experts))
        self.down.keep_stack(outputs, len(experts))
        self.down.keep_columns(units)
        for bias, runs in zip(self._biases, (gated, [] if units.start else outputs), strict=False):
            bias.keep_rows(runs)

    def _lora_slots(self) -> Tensor | None:
        buffers = self.gate_up.lora_buffers or self.down.lora_buffers
        return buffers.token_lora_slots() if buffers and buffers.active else None

    def _lora_weights(self, routes: Routes, lora_slots: Tensor | None) -> tuple[LoRAWeights | None, LoRAWeights | None]:
        gate_up, down = self.gate_up.lora_buffers, self.down.lora_buffers
        if lora_slots is None or not (buffers := gate_up or down):
            return None, None
        mapping = buffers.expert_mapping(routes.ids, lora_slots)
        return gate_up.lora_weights(mapping) if gate_up else None, down.lora_weights(mapping) if down else None


class SingleExpert(ExpertStack):
    """A dense MLP that runs as a one-expert MoE, since only the MoE kernels have its gating."""

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        routes = Routes(x.new_zeros(len(x), 1, dtype=torch.int32), x.new_ones(len(x), 1, dtype=torch.float32))
        return self.apply(norm(x) if norm else x, routes, self._lora_slots(), residual)


class MoE(ExpertStack):
    """`names` are the routed experts'. Any more that the router scores are zero experts, which return their input."""

    topk_ids: Tensor  # the last pass's top-k ids, [tokens, `routes`] int32; the runner provides it

    def __init__(
        self,
        scope: Scope,
        router: MoERouter,
        names: list[str],
        inner: int,
        *,
        shared: "SharedExperts | MoE | None" = None,
        bias: bool = False,
        gating: Gating | None = None,
    ) -> None:
        self.router = router
        hidden = router.gate.weight.inputs
        self.routes = router.rule.top_k  # experts per token, counting a fused shared expert
        self.shared_expert: MLP | SingleExpert | MoE | None = None
        self._dispatch: MoEDispatch | None = None
        self._tp_group: Group | None = None
        expert_parallel = scope.mesh.spreads_experts  # a shared expert then cannot be fused into the stack
        if not isinstance(shared, SharedExperts):
            self.shared_expert = shared
        elif (
            shared.inner == inner
            and not expert_parallel
            and _same_quantization(scope, shared.name, names[0], inner, hidden)
        ):
            names, self.routes = [*names, shared.name], self.routes + 1
        elif gating:
            self.shared_expert = SingleExpert(scope, [shared.name], hidden, shared.inner, 1, bias, gating)
        else:
            self.shared_expert = GatedMLP(scope / shared.name, hidden, shared.inner)
        super().__init__(scope, names, hidden, inner, min(self.routes, len(names)), bias, gating or Gating())

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        shared_expert = self.shared_expert and (
            self.shared_expert.down.weight if isinstance(self.shared_expert, MLP) else self.shared_expert.down
        )
        return [
            ShardConstraint(min(self.down.stacked, self.router.experts), "experts", "ep_size"),
            ShardConstraint(self.down.inputs, "units of an expert", "moe_tp_size"),
            *([ShardConstraint(shared_expert.inputs, "units of the shared experts")] if shared_expert else []),
        ]

    def shard(self, mesh: Mesh) -> None:
        experts, scored = self.down.stacked, self.router.experts
        own_experts = mesh.own_experts(experts, mesh.coords.attn_dp_rank)
        self._shard_weights(own_experts, mesh.own_expert_units(self.down.inputs))
        if mesh.spreads_experts or scored > experts:
            self._dispatch = MoEDispatch(mesh, experts, scored, self.ops.device)
        self._tp_group = mesh.attn_tp_group
        if self.shared_expert and mesh.attn_tp_group:
            self.shared_expert.shard_intermediate(mesh.attn_tp_group)

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        x = norm(x) if norm else x
        routed = (x, self.router(x, batch, self.topk_ids[: len(x)]), self._lora_slots())
        sharded = self._dispatch or self._tp_group
        if self._dispatch:
            output = self._dispatch(*routed, self.apply)
        else:
            output = self.apply(*routed, None if sharded else residual)
        if self.shared_expert:
            self.shared_expert(x, None, output, batch)
        if self._tp_group:
            self._tp_group.all_reduce(output)
        return residual.add_(output) if sharded and residual is not None else output


def _same_quantization(scope: Scope, one: str, other: str, inner: int, hidden: int) -> bool:
    """Quantisers often skip shared experts, and a stack has only one quantisation scheme."""

    def schemes(name: str) -> list[object]:
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        found = (
            scope.quant_config.find(f"{scope.prefix}{name}.{part}.weight", *shape) for part, shape in shapes.items()
        )
        return [packed_weight and packed_weight.scheme for packed_weight in found]

    return schemes(one) == schemes(other)
