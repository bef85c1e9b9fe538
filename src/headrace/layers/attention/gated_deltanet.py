"""Gated DeltaNet, a linear attention: a layer keeps a recurrent state of fixed size instead of keys and values."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.contract.kv_cache_spec import StateSpec
from headrace.distributed import Group
from headrace.layers.attention.attention import CachedAttention
from headrace.layers.linear import Linear
from headrace.layers.norm import RMSNorm
from headrace.layers.sharding import ShardConstraint, stretch
from headrace.layers.weights import Scope, VectorWeight
from headrace.ops import Batch
from headrace.ops.custom.gated_delta import DeltaRule, GatedDeltaOps


class DeltaShape(NamedTuple):
    hidden: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_kernel_size: int
    eps: float

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def head_inputs(self) -> tuple[int, int, int]:
        """The sizes of one key head's query, key and values."""
        return self.key_size, self.key_size, self.group * self.value_size


class _ConvWeight(VectorWeight):
    """The conv1d weight, regrouped by key head. A checkpoint has all query channels, then all key, then all value."""

    def __init__(self, scope: Scope, shape: DeltaShape) -> None:
        super().__init__(
            scope,
            scope.named({"weight": shape.key_heads * sum(shape.head_inputs)}),
            columns=(1, shape.conv_kernel_size),
        )
        self._delta = shape

    def keep_heads(self, heads: range) -> None:
        sizes = self._delta.head_inputs
        firsts = accumulate((self._delta.key_heads * size for size in sizes), initial=0)
        self.keep_rows(stretch(heads, size, first) for size, first in zip(sizes, firsts, strict=False))

    @property
    def _shape(self) -> tuple[int, ...]:
        width = sum(self._delta.head_inputs)
        return self._delta.conv_kernel_size, self.rows // width, width

    def write(self, name: str, first: int, rows: Tensor) -> None:
        channels = torch.arange(self.rows).view(self._shape[1:])
        indices = torch.cat([part.flatten() for part in channels.split_with_sizes(self._delta.head_inputs, dim=1)])
        self.value.flatten(1)[:, indices[first : first + len(rows)]] = rows[:, 0].T.to(self.value)


class GatedDeltaNet(CachedAttention):
    """For each key head, `qkv` gives the delta rule's inputs and then the output gates of its value heads."""

    spec: StateSpec
    pair_macs = 0

    def __init__(self, scope: Scope, shape: DeltaShape) -> None:
        inputs, width = sum(shape.head_inputs), shape.value_heads * shape.value_size
        super().__init__(
            qkv=Linear(scope, {"in_proj_qkvz": shape.key_heads * inputs + width}, shape.hidden),
            output=Linear(scope, {"out_proj": shape.hidden}, width),
            spec=StateSpec(
                heads=shape.key_heads,
                input_size=inputs,
                gate_size=2 * shape.group,
                state_size=shape.group * shape.key_size * shape.value_size,
            ),
        )
        self._shape = shape
        self._delta = self.ops.custom(GatedDeltaOps)
        self._gates = Linear(scope.plain, {"in_proj_ba": 2 * shape.value_heads}, shape.hidden)
        self._conv_weight = scope.declare(_ConvWeight(scope / "conv1d", shape))
        self._log_rates = scope.vector({"A_log": shape.value_heads}, torch.float32)
        self._bias = scope.vector({"dt_bias": shape.value_heads}, torch.float32)
        self._norm = RMSNorm(scope / "norm", shape.value_size, shape.eps)

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        return [ShardConstraint(self._shape.key_heads, "key heads of linear attention")]

    def _shard_heads(self, tp_group: Group) -> None:
        for linear in (self.qkv, self._gates):
            linear.shard_columnwise([tp_group.share(linear.weight.rows)])
        for vector in (self._log_rates, self._bias):
            vector.keep_rows([tp_group.share(vector.rows)])
        self._conv_weight.keep_heads(tp_group.share(self.spec.heads))
        self.spec = replace(self.spec, heads=self.spec.heads // tp_group.size)

    @cached_property
    def _rule(self) -> DeltaRule:
        shape = self._shape
        return DeltaRule(
            self._conv_weight.value, self._log_rates.value, self._bias.value, shape.key_size, shape.value_size
        )

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        x, by_head = norm(x) if norm else x, (self.spec.heads, -1)
        inputs, output_gates = self.qkv(x).unflatten(1, by_head).tensor_split([self.spec.input_size], dim=2)
        attn_output = self._delta.gated_delta_rule(
            inputs, self._gates(x).unflatten(1, by_head), self._rule, self.cache, batch
        )
        self.ops.gate(attn_output, output_gates, self._norm.value, swish=True)
        return self.output(attn_output, residual=residual)
