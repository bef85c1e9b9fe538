"""One call of paged attention, as every attention backend takes it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.ops.cuda.attention.layout import Heads
from headrace.ops.cuda.attention.tilings import Tilings, choose_tilings, padded
from headrace.ops.cuda.fp8 import as_bytes
from headrace.ops.cuda.gpu import SMALLEST_DOT, Gpu
from headrace.ops.types import NO_SCORE_MOD, Batch, PagedCache, ScoreMod, SharedPrefixes

MOST_PROGRAMS = 4096  # that a decode kernel's rows are split into
ENDLESS_WINDOW = 1 << 30  # only in a layer with a window do the kernels mask the start of a row
FEWEST_SHARING_ROWS = 4  # a smaller batch would lose more by one more launch than it could gain

Partials = tuple[Tensor, Tensor]
"""Softmax states in memory: each query's maximum and sum, and its weighted sum."""


class Counters(NamedTuple):
    """By these a kernel's programs share out work. They are zero between launches."""

    arrivals: Tensor  # for each row and KV head, the splits that have finished
    tiles: Tensor  # [1], the tiles that persistent blocks have taken

    @staticmethod
    def on(device: torch.device) -> "Counters":
        return Counters(*(torch.zeros(size, dtype=torch.int32, device=device) for size in (MOST_PROGRAMS, 1)))


class AttentionCall(NamedTuple):
    """Rows of up to `short_queries` queries for a KV head go to the decode kernel, the rest to the prefill kernel."""

    gpu: Gpu
    batch_invariant: bool
    counters: Counters
    output: Tensor
    queries: tuple[Tensor, ...]  # as `load_queries` takes them
    sinks: Tensor | None
    scale: float
    cache: PagedCache
    batch: Batch
    heads: Heads
    tilings: Tilings
    short_queries: int
    shared: SharedPrefixes | None = None  # if cascade attention runs first
    prefix_partials: Partials | None = None  # what it leaves
    expanded: Tensor | None = None  # marks the rows that `ExpandedMla` has chosen, which are left out

    @property
    def keys_and_prefixes(self) -> tuple[Any, ...]:
        """The arguments that all the Triton kernels take after their queries."""
        prefixes, scale = (self.shared, self.prefix_partials), self.scale * math.log2(math.e)
        return *storage_of(self.cache), self.batch.slots, *prefixes, scale, self.cache.scales

    def new_partials(self, queries: int) -> Partials:
        """For so many queries of each KV head."""
        count = queries * self.heads.kv
        sums, vectors = (
            self.output.new_empty(count, size, dtype=torch.float32) for size in (2, padded(self.heads.value_size))
        )
        return sums, vectors


def attention_call(
    gpu: Gpu,
    batch_invariant: bool,
    counters: Counters,
    queries: tuple[Tensor, ...],
    scale: float,
    cache: PagedCache,
    batch: Batch,
    sinks: Tensor | None = None,
    score_mod: ScoreMod = NO_SCORE_MOD,
) -> AttentionCall:
    """`queries` comes from `query_parts`."""
    output = torch.empty_like(queries[-1])
    heads = heads_of(cache, output.shape[1] // cache.layout.value_size)
    short_rows = batch.short_rows if batch.widest > 1 else 1
    tilings = choose_tilings(gpu, heads, output.itemsize, batch_invariant, short_rows, cache.values.itemsize == 1)

    cap, slopes, sharpens_after = score_mod
    heads = heads._replace(cap=float(cap), sloped=slopes is not None, sharpens_after=sharpens_after)
    if slopes is not None:
        queries = (*queries, slopes)
    if sharpens_after:
        queries = (*queries, batch.positions)

    call = AttentionCall(
        gpu, batch_invariant, counters, output, queries, sinks, scale, cache, batch, heads, tilings,
        short_queries=tilings.decode.queries,
    )  # fmt: skip
    if len(batch.order) < FEWEST_SHARING_ROWS or heads.window or heads.bidirectional:
        return call
    most_queries = max(tilings.cascade.budget * tilings.cascade.queries, len(batch.shared.tokens) * heads.group)
    return call._replace(shared=batch.shared, prefix_partials=call.new_partials(most_queries))


def query_parts(queries: Tensor, latent_queries: Tensor | None, cache: PagedCache) -> tuple[Tensor, ...]:
    """Those for the keys, and under MLA those for the values. The last has the output's shape."""
    if latent_queries is None:
        return (queries,)
    return queries if cache.layout.head_size else latent_queries, latent_queries


def storage_of(cache: PagedCache) -> tuple[Any, ...]:
    """Where there are no keys, kernels read nothing, but need a pointer."""
    keys = cache.keys if cache.layout.head_size else cache.values
    return as_bytes(keys), as_bytes(cache.values), cache.table, cache.table.stride(0)


def heads_of(cache: PagedCache, query_heads: int) -> Heads:
    layout = cache.layout
    group = query_heads // layout.heads
    if layout.values_in_keys:
        group = max(size for size in range(1, SMALLEST_DOT + 1) if group % size == 0)
    window = layout.window or (ENDLESS_WINDOW if layout.skips_first else 0)
    return Heads(
        query_heads // group, group, layout.heads, layout.head_size, padded(layout.head_size), layout.value_size,
        layout.values_in_keys, cache.page_size, window, layout.chunked, layout.stride, layout.bidirectional,
        layout.skips_first,
    )  # fmt: skip
