"""Cross-attention from tokens to encoder outputs that are not part of the sequence. It runs on PyTorch's ops."""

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

BLOCK_TOKENS = 64  # query tokens whose scores are materialised at once


class PartialAttention(NamedTuple):
    """Attention over a subset of the keys, which can be merged with that over the rest."""

    output: Tensor
    lse: Tensor  # log-sum-exp of the scores

    def merge(self, other: "PartialAttention") -> "PartialAttention":
        lse = torch.logaddexp(self.lse, other.lse)
        return PartialAttention(self.output * (self.lse - lse).exp() + other.output * (other.lse - lse).exp(), lse)


class CrossAttention:
    """Grouped-query cross-attention, with QK norm and no RoPE."""

    def __init__(self, queries: Linear, keys_values: Linear, output: Linear, norms: tuple[RMSNorm, RMSNorm]) -> None:
        self._queries = queries
        self._keys_values = keys_values
        self._output = output
        self._query_norm, self._key_norm = norms
        self._head_size = self._key_norm.weight.rows
        self._heads = keys_values.weight.outputs // (2 * self._head_size)
        # PyTorch's reduction order depends on the number of queries.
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

    def __call__(self, x: Tensor, norm: RMSNorm, cross_kvs: Sequence[CrossKV]) -> Tensor:
        """`x` holds the tokens of each of `cross_kvs`, concatenated in order."""
        fused = self._queries(x, norm=norm)
        queries = _normed(fused.unflatten(1, (self._heads, -1, self._head_size)), self._query_norm)
        outputs = []
        for own, cross_kv in zip(queries.split([each.tokens for each in cross_kvs]), cross_kvs, strict=True):
            # [1, KV heads, tokens * their query heads, size]
            blocks = [block.transpose(0, 1).flatten(1, 2)[None] for block in own.split(self._block_tokens)]
            outputs += self._attend(blocks, cross_kv.sources)
        by_token = torch.cat(outputs, dim=2)[0].unflatten(1, (len(x), -1)).transpose(0, 1)
        return self._output(fused.copy_(by_token.flatten(1)))

    def _attend(self, blocks: list[Tensor], sources: Sequence[CrossKVSource]) -> list[Tensor]:
        """Takes several sources one at a time, since they may not all fit in device memory."""
        if len(sources) == 1:
            keys, values = self._keys_and_values(sources[0])
            return [functional.scaled_dot_product_attention(block, keys, values) for block in blocks]
        merged: list[PartialAttention] = []
        for keys, values in map(self._keys_and_values, sources):
            own = [self._partial(block, keys, values) for block in blocks]
            merged = list(map(PartialAttention.merge, merged, own)) if merged else own
        return [each.output.to(blocks[0].dtype) for each in merged]

    def _partial(self, queries: Tensor, keys: Tensor, values: Tensor) -> PartialAttention:
        scores = (queries * self._head_size**-0.5 @ keys.mT).float()
        return PartialAttention(scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1, keepdim=True))

    def _keys_and_values(self, source: CrossKVSource) -> tuple[Tensor, Tensor]:
        both = source.project(self._project)[..., : source.visible, :]
        return both[:1], both[1:]

    def _project(self, features: Tensor) -> Tensor:
        """[2, KV heads, features, size]"""
        keys, values = self._keys_values(features).unflatten(1, (2, self._heads, -1)).permute(1, 2, 0, 3)
        return torch.stack([_normed(keys, self._key_norm), values])


def _normed(heads: Tensor, norm: RMSNorm) -> Tensor:
    return functional.rms_norm(heads, heads.shape[-1:], norm.weight.value.to(heads.dtype), norm.eps)
