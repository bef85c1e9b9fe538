"""Grouped-query attention over the paged KV cache, and the base classes of every layer that owns a cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from headrace.contract.kv_cache_spec import AttentionSpec, KVCacheSpec
from headrace.distributed import Group, Mesh
from headrace.layers.attention.kv_cache_scales import KVCacheScales
from headrace.layers.linear import Linear
from headrace.layers.norm import RMSNorm
from headrace.layers.rotary import Rotary
from headrace.layers.sharding import OwnHeads, ShardConstraint, ShardSlice, head_shard_constraints, stretch
from headrace.layers.weights import VectorWeight
from headrace.ops import NO_SCORE_MOD, Batch, HeadNorm, Ops, PagedCache, Qkv, RopeCache, ScoreMod

Adjustment = Callable[[Qkv, Batch], None]
"""A family's hook that changes queries, keys or values in place, before RoPE."""


class HeadAdjustment(ABC):
    """An `Adjustment` with per-head weights, or one that mixes heads, and so must be sharded with the attention."""

    @abstractmethod
    def __call__(self, qkv: Qkv, batch: Batch) -> None: ...

    @abstractmethod
    def shard(self, tp_group: Group, own: OwnHeads, head_size: int) -> None: ...


class KVCacheLayer(ABC):
    """A layer that owns a KV cache and attends to it."""

    _cache: PagedCache  # the runner provides it, once it knows how much memory there is
    rotary: Rotary | None = None  # if set, the runner provides `rope_cache` too
    scales: KVCacheScales | None = None

    def __init__(self, ops: Ops, spec: KVCacheSpec) -> None:
        self.ops = ops
        self.spec = spec
        self.rope_cache = RopeCache(torch.empty(0, 0, device=ops.device))  # rotates nothing

    @property
    def cache(self) -> PagedCache:
        return self._cache

    @cache.setter
    def cache(self, cache: PagedCache) -> None:
        self._cache = self.scales.attach(cache) if self.scales else cache

    @property
    @abstractmethod
    def pair_macs(self) -> int:
        """Multiply-accumulates (MACs) for one query token and one key."""


class CachedAttention(KVCacheLayer):
    """An attention block with its input and output projections. It is called like a `FeedForward`."""

    def __init__(self, qkv: Linear, output: Linear, spec: KVCacheSpec) -> None:
        super().__init__(qkv.ops, spec)
        self.qkv = qkv
        self.output = output
        if self.ops.cache_format(spec.layout) == torch.float8_e4m3fn:
            module = next(iter(qkv.weight.shapes)).rsplit(".", 2)[0]
            self.scales = KVCacheScales(module, spec.layout, self.ops.device)

    @property
    def kv_layers(self) -> list[KVCacheLayer]:
        return [self]

    @property
    @abstractmethod
    def shard_constraints(self) -> Sequence[ShardConstraint]: ...

    def shard(self, mesh: Mesh) -> None:
        if mesh.attn_tp_group:
            self._shard_heads(mesh.attn_tp_group)
            self.output.shard_rowwise(mesh.attn_tp_group.share(self.output.weight.inputs), mesh.attn_tp_group)

    @abstractmethod
    def _shard_heads(self, tp_group: Group) -> None:
        """Shards everything but the output projection by head."""

    @abstractmethod
    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor: ...

    def fill_kv_cache(self, x: Tensor, norm: RMSNorm | None, batch: Batch) -> None:
        """Writes the KV cache only, for a pass whose output is not needed."""
        self(x, norm, None, batch)


class Attention(CachedAttention):
    """Grouped-query attention (GQA), with RoPE unless `rotary.size` is 0."""

    spec: AttentionSpec
    rotary: Rotary

    def __init__(
        self, qkv: Linear, output: Linear, spec: AttentionSpec, rotary: Rotary, *, scale: float | None = None,
        head_norms: tuple[RMSNorm, RMSNorm] | None = None, sinks: VectorWeight | None = None,
        adjustments: Sequence[Adjustment] = (), score_mod: ScoreMod = NO_SCORE_MOD,
    ) -> None:  # fmt: skip
        super().__init__(qkv, output, spec)
        self.rotary = rotary
        self.scale = scale or spec.head_size**-0.5
        self.head_norms = head_norms
        self.sinks = sinks
        self.adjustments = adjustments
        self.score_mod = score_mod

    @property
    def pair_macs(self) -> int:
        return 2 * self.output.weight.inputs

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        return head_shard_constraints(self.output.weight.inputs // self.spec.head_size, self.spec.heads)

    def _shard_heads(self, tp_group: Group) -> None:
        size = self.spec.head_size
        own = OwnHeads.of(tp_group, self.output.weight.inputs // size, self.spec.heads)
        self.qkv.shard_columnwise(self._rows_of(own))
        self.spec = replace(self.spec, heads=len(own.kv))
        if self.scales:
            self.scales.keep_heads(own.kv)
        if self.sinks:
            self.sinks.keep_rows([own.queries])
        if self.score_mod.slopes is not None:
            self.score_mod = self.score_mod._replace(slopes=ShardSlice([own.queries]).of(self.score_mod.slopes).clone())
        for adjustment in self.adjustments:
            if isinstance(adjustment, HeadAdjustment):
                adjustment.shard(tp_group, own, size)

    def _rows_of(self, own: OwnHeads) -> list[range]:
        """The rows of `qkv` that hold this rank's heads, in the layout that `_split` reads."""
        size, keys = self.spec.head_size, self.qkv.weight.rows - self.spec.kv_width
        query_rows = size * keys // self.output.weight.inputs
        return [
            stretch(own.queries, query_rows),
            *(stretch(own.kv, size, keys + part * self.spec.heads * size) for part in (0, 1)),
        ]

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x, norm=norm), batch), residual=residual)

    def fill_kv_cache(self, x: Tensor, norm: RMSNorm | None, batch: Batch) -> None:
        self._store(self.qkv(x, norm=norm), batch)

    def attend(self, fused: Tensor, batch: Batch) -> Tensor:
        queries, sinks = self._store(fused, batch), self.sinks.value if self.sinks else None
        return self.ops.attend(queries, self.scale, self.cache, batch, sinks=sinks, score_mod=self.score_mod)

    def _store(self, fused: Tensor, batch: Batch) -> Tensor:
        """Applies the adjustments and RoPE, writes keys and values to the cache, and returns the queries."""
        qkv = self._split(fused)
        for adjust in self.adjustments:
            adjust(qkv, batch)
        return self.ops.rotate_and_store(qkv, self.rope_cache, self._head_norm(), self.cache, self._own_angles(batch))

    def _own_angles(self, batch: Batch) -> Batch:
        """Drops per-token angles that are meant for the model's other layers."""
        return batch if batch.angles is None or self.rotary.by_token else batch._replace(angles=None)

    def _split(self, fused: Tensor) -> Qkv:
        return Qkv.split(fused, self.cache.layout)

    def _head_norm(self) -> HeadNorm | None:
        if self.head_norms is None:
            return None
        query_norm, key_norm = self.head_norms
        return HeadNorm(query_norm.value.weight, key_norm.value.weight, query_norm.eps)


class GatedAttention(Attention):
    """Attention with an output gate: each query head is followed by its gates, whose sigmoids scale its output."""

    def attend(self, fused: Tensor, batch: Batch) -> Tensor:
        attn_output = super().attend(fused, batch)
        self.ops.gate(attn_output, Qkv.split(fused, self.cache.layout).queries[:, 1::2])
        return attn_output

    def _split(self, fused: Tensor) -> Qkv:
        qkv = super()._split(fused)
        return qkv._replace(queries=qkv.queries[:, ::2])


@dataclass
class HeadLayerNorms(HeadAdjustment):
    """QK LayerNorm. `gains` and `biases` are (query, key), and each is either shared by all heads or per head."""

    gains: Sequence[VectorWeight]
    eps: float
    biases: Sequence[VectorWeight] = ()

    def __call__(self, qkv: Qkv, batch: Batch) -> None:
        gains, eps, biases = self.gains, self.eps, self.biases
        for index, heads in enumerate((qkv.queries, qkv.keys)):
            size = heads.shape[2]
            normed = functional.layer_norm(heads.float(), (size,), eps=eps).mul_(gains[index].value.view(-1, size))
            heads.copy_(normed.add_(biases[index].value.view(-1, size)) if biases else normed)

    def shard(self, tp_group: Group, own: OwnHeads, head_size: int) -> None:
        for weight, heads in (*zip(self.gains, own, strict=True), *zip(self.biases, own, strict=False)):
            if len(next(iter(weight.shapes.values()))) == 2:  # [heads, head size]
                weight.keep_rows([heads])
            elif weight.rows > head_size:
                weight.keep_rows([stretch(heads, head_size)])


def clipping(limit: float | None) -> list[Adjustment]:
    """The adjustment for a config's `clip_qkv`, if it sets one."""
    if limit is None:
        return []

    def clip(qkv: Qkv, batch: Batch) -> None:
        for part in qkv:
            part.clamp_(-limit, limit)

    return [clip]
