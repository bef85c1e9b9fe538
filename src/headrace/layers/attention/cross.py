"""Attention from tokens to the features of media that are no part of the sequence. It runs on torch's own ops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.distributed import Mesh
from headrace.layers.linear import Linear
from headrace.layers.norm import RMSNorm
from headrace.layers.sharding import OwnHeads, ShardConstraint, head_shard_constraints, stretch
from headrace.ops.cross_kv import CrossKV, CrossKVSource

BLOCK_TOKENS = 64  # whose scores may exist at once


class Partial(NamedTuple):
    """Attention over some of the keys."""

    mixed: Tensor
    total: Tensor  # the log of the softmax's denominator

    def merge(self, other: "Partial") -> "Partial":
        total = torch.logaddexp(self.total, other.total)
        return Partial(self.mixed * (self.total - total).exp() + other.mixed * (other.total - total).exp(), total)


class CrossAttention:
    """Grouped queries, with a norm on each query and key head, and with no positions."""

    def __init__(self, queries: Linear, keys_values: Linear, output: Linear, norms: tuple[RMSNorm, RMSNorm]) -> None:
        self._queries = queries
        self._keys_values = keys_values
        self._output = output
        self._query_norm, self._key_norm = norms
        self._head_size = self._key_norm.weight.rows
        self._heads = keys_values.weight.outputs // (2 * self._head_size)
        # torch's sums depend on how many queries it is given.
        self._block_tokens = 1 if queries.ops.batch_invariant else BLOCK_TOKENS

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        return head_shard_constraints(self._queries.weight.rows // self._head_size, self._heads)

    def shard(self, mesh: Mesh) -> None:
        if shards := mesh.shards:
            size = self._head_size
            own = OwnHeads.of(shards, self._queries.weight.rows // size, self._heads)
            self._queries.shard_columnwise([stretch(own.queries, size)])
            self._keys_values.shard_columnwise([stretch(own.kv, size, part * self._heads * size) for part in (0, 1)])
            self._output.shard_rowwise(stretch(own.queries, size), shards)
            self._heads = len(own.kv)

    def __call__(self, x: Tensor, norm: RMSNorm, views: Sequence[CrossKV]) -> Tensor:
        """`x` has the tokens of one view after those of the other."""
        fused = self._queries(x, norm=norm)
        queries = _normed(fused.unflatten(1, (self._heads, -1, self._head_size)), self._query_norm)
        mixed = []
        for own, view in zip(queries.split([each.tokens for each in views]), views, strict=True):
            # [1, KV heads, tokens * their query heads, size]
            blocks = [block.transpose(0, 1).flatten(1, 2)[None] for block in own.split(self._block_tokens)]
            mixed += self._attend(blocks, view.sources)
        by_token = torch.cat(mixed, dim=2)[0].unflatten(1, (len(x), -1)).transpose(0, 1)
        return self._output(fused.copy_(by_token.flatten(1)))

    def _attend(self, blocks: list[Tensor], sources: Sequence[CrossKVSource]) -> list[Tensor]:
        """Of several sources one at a time, since the device may have no room for them all."""
        if len(sources) == 1:
            keys, values = self._recall(sources[0])
            return [functional.scaled_dot_product_attention(block, keys, values) for block in blocks]
        merged: list[Partial] = []
        for keys, values in map(self._recall, sources):
            own = [self._partial(block, keys, values) for block in blocks]
            merged = list(map(Partial.merge, merged, own)) if merged else own
        return [each.mixed.to(blocks[0].dtype) for each in merged]

    def _partial(self, queries: Tensor, keys: Tensor, values: Tensor) -> Partial:
        scores = (queries * self._head_size**-0.5 @ keys.mT).float()
        return Partial(scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1, keepdim=True))

    def _recall(self, source: CrossKVSource) -> tuple[Tensor, Tensor]:
        both = source.project(self._project)[..., : source.visible, :]
        return both[:1], both[1:]

    def _project(self, features: Tensor) -> Tensor:
        """[2, KV heads, features, size]"""
        keys, values = self._keys_values(features).unflatten(1, (2, self._heads, -1)).permute(1, 2, 0, 3)
        return torch.stack([_normed(keys, self._key_norm), values])


def _normed(heads: Tensor, norm: RMSNorm) -> Tensor:
    return functional.rms_norm(heads, heads.shape[-1:], norm.weight.value.to(heads.dtype), norm.eps)
