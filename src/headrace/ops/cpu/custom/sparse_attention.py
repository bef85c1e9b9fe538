"""Sparse attention, by `kernels/indexer.c` and `kernels/attention.c`."""

from typing import TYPE_CHECKING

from torch import Tensor

from headrace.ops.cpu.arguments import batch_of, cache_of, heads_of, rows_of
from headrace.ops.custom.sparse_attention import SparseAttentionOps
from headrace.ops.types import Batch, PagedCache

if TYPE_CHECKING:
    from headrace.ops.cpu.ops import CpuOps


class CpuSparseAttentionOps(SparseAttentionOps):
    ops: "CpuOps"

    def select_keys(self, queries: Tensor, weights: Tensor, budget: int, cache: PagedCache, batch: Batch) -> Tensor:
        selected = self.ops.integers(len(queries) * budget).view(-1, budget)
        tokens, heads = weights.shape
        self.ops.call(
            "select_keys",
            selected=selected,
            budget=budget,
            queries=heads_of(queries),
            weights=rows_of(weights),
            tokens=tokens,
            heads=heads,
            cache=cache_of(cache),
            batch=batch_of(batch),
        )
        return selected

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
        return self.ops.call_attend(
            queries, latent_queries, scale, cache, batch, sinks, selected=selected, compressed=compressed
        )
