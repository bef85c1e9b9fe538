"""Sparse attention (DeepSeek-V3.2 and V4): an indexer selects each token's keys, and the token attends to those."""

from torch import Tensor

from headrace.ops.interface import CustomOps
from headrace.ops.reference import attention
from headrace.ops.types import NO_SCORE_MOD, Batch, PagedCache


class SparseAttentionOps(CustomOps):
    def select_keys(self, queries: Tensor, weights: Tensor, budget: int, cache: PagedCache, batch: Batch) -> Tensor:
        """[T, budget] int32: the numbers of each token's best entries up to its own, in order. The rest is undefined.

        The cache has one head, and without keys its values serve. A key's score is the sum, over query heads, of
        `weights` [T, heads] times relu(q·k). Ties go to the earlier key.
        """
        return attention.select_keys(queries.reshape(*weights.shape, -1), weights, budget, cache, batch)

    def attend(
        self,
        queries: Tensor,
        scale: float,
        cache: PagedCache,
        batch: Batch,
        *,
        latent_queries: Tensor | None = None,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
        compressed: PagedCache | None = None,
    ) -> Tensor:
        """As `Ops.attend`, with `selected`, `compressed` or both.

        Beside the cache's window, a token sees the `compressed` entries that end at or before it. With `selected`,
        from `select_keys`, it sees only those: of `compressed`, or else of the cache.
        """
        heads = attention.join_queries(queries, latent_queries, cache)
        return attention.attend(heads, scale, cache, compressed, batch, sinks, selected, NO_SCORE_MOD)
