"""Cross-attention from tokens to encoder outputs that are not part of the sequence, over the paged KV cache."""

from collections.abc import Sequence

from msgspec.structs import replace
from torch import Tensor

from headrace.contract.kv_cache_spec import CrossAttentionSpec
from headrace.distributed import Group
from headrace.layers.attention.attention import CachedAttention
from headrace.layers.linear import Linear
from headrace.layers.norm import RMSNorm
from headrace.layers.sharding import OwnHeads, ShardConstraint, head_shard_constraints, stretch
from headrace.ops import Batch, HeadNorm, Qkv


class CrossAttention(CachedAttention):
    """Grouped-query cross-attention, without RoPE. Its `qkv` gives only the queries."""

    spec: CrossAttentionSpec
    pair_macs = 0  # its cost does not grow with the sequence

    def __init__(
        self, queries: Linear, keys_values: Linear, output: Linear, spec: CrossAttentionSpec, *,
        head_norms: tuple[RMSNorm, RMSNorm] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(queries, output, spec)
        self._keys_values = keys_values
        self._query_norm = head_norms[0] if head_norms else None
        self._key_norm = head_norms[1] if head_norms else None

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        return head_shard_constraints(self.qkv.weight.rows // self.spec.head_size, self.spec.heads)

    def _shard_heads(self, tp_group: Group) -> None:
        heads, size = self.spec.heads, self.spec.head_size
        own = OwnHeads.of(tp_group, self.qkv.weight.rows // size, heads)
        self.qkv.shard_columnwise([stretch(own.queries, size)])
        self._keys_values.shard_columnwise([stretch(own.kv, size, part * heads * size) for part in (0, 1)])
        self.spec = replace(self.spec, heads=len(own.kv))

    def store(self, encoder_states: Tensor, batch: Batch) -> None:
        """Writes the keys and values of [n, hidden size] encoder outputs, at the slots and positions of `batch`."""
        qkv = Qkv.split(self._keys_values(encoder_states), self.cache.layout)  # with no query heads
        head_norm = None
        if self._key_norm:
            weight = self._key_norm.value.weight
            head_norm = HeadNorm(weight, weight, self._key_norm.eps)
        self.ops.rotate_and_store(qkv, self.rope_cache, head_norm, self.cache, batch)

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        """`batch` is that of the step's `CrossAttnMetadata`."""
        heads = self.qkv(x, norm=norm).unflatten(1, (-1, self.spec.head_size))
        query_norm = self._query_norm.value if self._query_norm else None
        queries = self.ops.rotate_queries(heads, self.rope_cache, query_norm, batch)
        return self.output(self.ops.attend(queries, self.spec.head_size**-0.5, self.cache, batch), residual=residual)
