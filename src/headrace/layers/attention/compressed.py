"""DeepSeek-V4's attention to a sliding window and to compressed KV. One head is both key and value.

States that a compressor has yet to pool are kept in an ordinary sliding-window cache. So prefix caching, chunked
prefill, preemption and rejected draft tokens need no special handling.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import CompressedKVSpec, HiddenStateSpec, SlidingWindowMLASpec
from headrace.distributed import Group
from headrace.layers.attention.attention import CachedAttention, KVCacheLayer
from headrace.layers.linear import Linear
from headrace.layers.norm import RMSNorm
from headrace.layers.rotary import Rotary
from headrace.layers.sharding import ShardConstraint, stretch
from headrace.layers.weights import Scope
from headrace.ops import Batch, Norm
from headrace.ops.custom.compressed_kv import CompressedKVOps, Compression
from headrace.ops.custom.sparse_attention import SparseAttentionOps


class HeadShape(NamedTuple):
    hidden: int
    query_rank: int
    heads: int
    size: int
    eps: float


class CompressorInputCache(KVCacheLayer):
    """The sliding-window cache of a compressor's inputs. No query attends to it."""

    pair_macs = 0


class Compressor(KVCacheLayer):
    """Pools every `stride` tokens into one entry of compressed KV, which is its cache.

    With `series` = 2, an entry also pools the `stride` tokens before its own.
    """

    spec: CompressedKVSpec

    def __init__(self, scope: Scope, shape: HeadShape, rotary: Rotary, stride: int, series: int) -> None:
        super().__init__(scope.ops, CompressedKVSpec(shape.size, stride))
        self.rotary = rotary
        width = series * shape.size
        self._heads = shape.heads
        self._kv_ops = self.ops.custom(CompressedKVOps)
        self._states = Linear(scope.unrounded, {"kv_proj": width, "gate_proj": width}, shape.hidden)
        self._bias = scope.table("position_bias", stride, width)
        self._norm = RMSNorm(scope / "kv_norm", shape.size, shape.eps)
        self.recent = CompressorInputCache(self.ops, HiddenStateSpec(2 * width, window=series * stride))

    @property
    def pair_macs(self) -> int:
        return self._heads * self.spec.size // self.spec.stride

    def __call__(self, x: Tensor, batch: Batch) -> None:
        self.ops.store(self._states(x), self.recent.cache, batch)
        compression = Compression(self._bias.value, self._norm.value, self.rope_cache)
        self._kv_ops.compress(self.recent.cache, self.cache, compression, batch)


class CompressedIndexer:
    """Selects the top `budget` compressed entries for each token, by a small compressed KV cache of its own."""

    def __init__(self, scope: Scope, shape: HeadShape, rotary: Rotary, stride: int, budget: int) -> None:
        self.keys = Compressor(scope, shape, rotary, stride, series=2)
        self._queries = Linear(scope, {"q_b_proj": shape.heads * shape.size}, shape.query_rank)
        self._weights = Linear(scope.unrounded, {"scorer.weights_proj": shape.heads}, shape.hidden)
        self._budget = budget
        self._kv_ops, self._sparse = scope.ops.custom(CompressedKVOps), scope.ops.custom(SparseAttentionOps)

    def __call__(self, x: Tensor, query_latents: Tensor, batch: Batch) -> Tensor:
        keys = self.keys
        keys(x, batch)
        queries = self._queries(query_latents).unflatten(1, (-1, keys.spec.size))
        self._kv_ops.rope(queries, keys.rope_cache, None, batch)
        return self._sparse.select_keys(queries, self._weights(x), self._budget, keys.cache, batch)


class CompressedAttention(CachedAttention):
    """Its output projection is low-rank, with a down projection for each of `groups` groups of heads."""

    def __init__(
        self, scope: Scope, shape: HeadShape, rotary: Rotary, window: int, groups: int, output_rank: int,
        compressor: Compressor | None, indexer: CompressedIndexer | None,
    ) -> None:  # fmt: skip
        super().__init__(
            qkv=Linear(scope, {"q_a_proj": shape.query_rank, "kv_proj": shape.size}, shape.hidden),
            output=Linear(scope, {"o_b_proj": shape.hidden}, groups * output_rank),
            spec=SlidingWindowMLASpec(shape.size, window),
        )
        self.rotary = rotary
        self.scale = shape.size**-0.5
        width = shape.heads * shape.size
        self._shape = shape
        self._kv_ops, self._sparse = self.ops.custom(CompressedKVOps), self.ops.custom(SparseAttentionOps)
        self._compressor = compressor
        if compressor:
            compressor.scales = self.scales
        self._indexer = indexer
        self._query_norm = RMSNorm(scope / "q_a_norm", shape.query_rank, shape.eps)
        self._query_up = Linear(scope, {"q_b_proj": width}, shape.query_rank)
        self._head_norm = Norm(
            torch.ones(shape.size, dtype=self.ops.activation_dtype, device=self.ops.device), shape.eps
        )
        self._key_norm = RMSNorm(scope / "kv_norm", shape.size, shape.eps)
        self._sinks = scope.vector({"sinks": shape.heads}, torch.float32)
        self._output_down = scope.plain.matrix({"o_a_proj.weight": groups * output_rank}, width // groups, groups)

    @property
    def kv_layers(self) -> list[KVCacheLayer]:
        compressors = filter(None, (self._compressor, self._indexer.keys if self._indexer else None))
        return [self, *(layer for each in compressors for layer in (each, each.recent))]

    @property
    def pair_macs(self) -> int:
        """Zero, since the window's cost does not grow with the sequence."""
        return 0

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        return [
            ShardConstraint(self._shape.heads, "attention heads"),
            ShardConstraint(self._output_down.stacked, "groups of heads"),
        ]

    def _shard_heads(self, tp_group: Group) -> None:
        own, stack = tp_group.share(self._shape.heads), self._output_down
        self._query_up.shard_columnwise([stretch(own, self._shape.size)])
        self._sinks.keep_rows([own])
        stack.keep_stack([tp_group.share(stack.rows)], stack.stacked // tp_group.size)
        self._shape = self._shape._replace(heads=len(own))

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        ops, shape, x = self.ops, self._shape, norm(x) if norm else x
        latents, keys = self.qkv(x).split_with_sizes([shape.query_rank, shape.size], dim=1)
        self._kv_ops.rope(keys[:, None], self.rope_cache, self._key_norm.value, batch)
        ops.store(keys, self.cache, batch)
        latents = self._query_norm(latents)
        queries = self._query_up(latents)
        heads = queries.unflatten(1, (shape.heads, -1))
        self._kv_ops.rope(heads, self.rope_cache, self._head_norm, batch)

        no_keys, sinks = heads[:, :, :0], self._sinks.value
        if self._compressor:
            self._compressor(x, batch)
            attn_output = self._sparse.attend(
                no_keys, self.scale, self.cache, batch, latent_queries=queries, sinks=sinks,
                selected=self._indexer(x, latents, batch) if self._indexer else None, compressed=self._compressor.cache,
            )  # fmt: skip
        else:
            attn_output = ops.attend(no_keys, self.scale, self.cache, batch, latent_queries=queries, sinks=sinks)
        # The values are the keys and so carry RoPE. The inverse rotation makes their positions relative.
        self._kv_ops.rope(attn_output.unflatten(1, (shape.heads, -1)), self.rope_cache, None, batch, backwards=True)
        stack = self._output_down.value
        return self.output(ops.linear_by_head(attn_output.unflatten(1, (stack.stacked, -1)), stack), residual=residual)
