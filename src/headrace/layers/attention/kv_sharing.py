"""KV sharing across layers, as in Gemma 3n and YOCO: a layer attends to an earlier layer's keys and values."""

from torch import Tensor

from headrace.contract.kv_cache_spec import FullAttentionSpec, SlidingWindowSpec
from headrace.errors import StartupError
from headrace.layers.attention.attention import Attention, KVCacheLayer
from headrace.layers.linear import Linear
from headrace.layers.norm import RMSNorm
from headrace.layers.sharding import OwnHeads, stretch
from headrace.ops import NO_SCORE_MOD, Batch, ScoreMod


class KVSharingAttention(Attention):
    """It has the KV heads, the window and the RoPE of `target`, and its `qkv` gives only the queries.

    It is not among the model's `kv_layers`, so the cache is allocated, offloaded and transferred once, as the target's.
    """

    def __init__(
        self, queries: Linear, output: Linear, target: Attention, *, scale: float | None = None,
        query_norm: RMSNorm | None = None, score_mod: ScoreMod = NO_SCORE_MOD,
    ) -> None:  # fmt: skip
        if not (target.kv_layers and isinstance(target.spec, FullAttentionSpec | SlidingWindowSpec)):
            raise StartupError("A layer can share only the KV cache of a causal attention layer that writes its own.")
        super().__init__(queries, output, target.spec, target.rotary, scale=scale, score_mod=score_mod)
        self.target = target
        self.scales = None  # the target's come with its cache
        self._query_norm = query_norm

    @property
    def kv_layers(self) -> list[KVCacheLayer]:
        return []

    def _rows_of(self, own: OwnHeads) -> list[range]:
        return [stretch(own.queries, self.spec.head_size)]

    def fill_kv_cache(self, x: Tensor, norm: RMSNorm | None, batch: Batch) -> None:
        """The target has done that."""

    def attend(self, fused: Tensor, batch: Batch) -> Tensor:
        heads = fused.unflatten(1, (-1, self.spec.head_size))
        norm = self._query_norm.value if self._query_norm else None
        queries = self.ops.rotate_queries(heads, self.target.rope_cache, norm, self._own_angles(batch))
        return self.ops.attend(queries, self.scale, self.target.cache, batch, score_mod=self.score_mod)
