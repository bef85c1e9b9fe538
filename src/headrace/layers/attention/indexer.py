"""The indexer of DeepSeek Sparse Attention (DeepSeek-V3.2)."""

from torch import Tensor

from headrace.contract.kv_cache_spec import IndexerSpec
from headrace.layers.attention.attention import KVCacheLayer
from headrace.layers.linear import Linear
from headrace.layers.norm import BiasedLayerNorm
from headrace.layers.rotary import Rotary
from headrace.layers.weights import Scope
from headrace.ops import Batch, Qkv
from headrace.ops.custom.sparse_attention import SparseAttentionOps

NORM_EPS = 1e-6


class Indexer(KVCacheLayer):
    """Selects the top `budget` keys for each token to attend to, by small heads that share one cached key.

    Constant factors of the scores cannot change the ranking, so they are left out.
    """

    spec: IndexerSpec

    def __init__(
        self, scope: Scope, hidden: int, query_rank: int, heads: int, size: int, rotary: Rotary, budget: int
    ) -> None:
        super().__init__(scope.ops, IndexerSpec(size))
        self.rotary = rotary
        self._queries = Linear(scope, {"wq_b": heads * size}, query_rank)
        self._key = Linear(scope, {"wk": size}, hidden)
        self._key_norm = BiasedLayerNorm(scope / "k_norm", size, NORM_EPS)
        self._weights = Linear(scope.unrounded, {"weights_proj": heads}, hidden)
        self._budget = budget
        self._sparse = self.ops.custom(SparseAttentionOps)

    @property
    def pair_macs(self) -> int:
        return self._queries.weight.outputs

    def __call__(self, x: Tensor, query_latents: Tensor, batch: Batch) -> Tensor:
        queries = self._queries(query_latents).unflatten(1, (-1, self.spec.head_size))
        keys = self._key_norm(self._key(x))[:, None]
        rotated = self.ops.rotate_and_store(Qkv(queries, keys, keys), self.rope_cache, None, self.cache, batch)
        return self._sparse.select_keys(rotated, self._weights(x), self._budget, self.cache, batch)
