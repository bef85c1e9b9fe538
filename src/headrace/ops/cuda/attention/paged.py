"""Paged decode and prefill attention: each row attends to its own keys.

The decode kernel takes the rows whose queries fit one small tile. It is memory-bound, so when rows are few their keys
are split over several programs (split-KV). The prefill kernel cuts the other rows into large tiles. Both kernels find
their rows and lengths in device memory, so one graph serves any mix of rows.
"""

import triton
import triton.language as tl

from headrace.ops.cuda.attention.cascade import resume, row_prefix
from headrace.ops.cuda.attention.layout import find_tile, first_visible, load_queries, query_heads
from headrace.ops.cuda.attention.softmax import (
    LOWEST,
    finish_softmax,
    fold_keys,
    join_softmax,
    start_softmax,
    store_softmax,
    with_key_scale,
)
from headrace.ops.cuda.pdl import pdl_wait

LONG_SPAN = tl.constexpr(256)  # keys; a row has more splits than are merged at once only if each gets so many


@triton.jit
def _last_seen(indices: tl.tensor, count: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """The last token that each query sees in a row of `count` tokens, counted from the row's first."""
    return indices * 0 + count - 1 if HEADS.bidirectional else indices // HEADS.group


@triton.jit
def _further(
    ahead: tl.tensor, row_start: tl.tensor, count: tl.tensor, indices: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """How many keys those queries see beyond their own."""
    further = 0
    if ahead is not None:
        further = tl.load(ahead + row_start + tl.minimum(indices // HEADS.group, count - 1)).to(tl.int32)
    return further


@triton.jit
def decode_attention_kernel(
    output: tl.tensor,
    sinks: tl.tensor,
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    shared: tl.tuple,
    prefix_partials: tl.tuple,
    scale: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    ahead: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    live_rows: tl.tensor,
    partials: tl.tuple,
    arrivals: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    PREFIX_TILING: tl.constexpr,
    HEAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Programs are numbered by row, then split, then KV head. Long rows come first, so that short ones fill the end."""
    KEYS: tl.constexpr = TILING.keys
    kv_head = tl.program_id(0) % HEADS.kv
    scale = with_key_scale(scale, cache_scales, kv_head, HEADS)
    rows = tl.load(live_rows).to(tl.int32)
    splits = tl.minimum(tl.maximum(TILING.budget // tl.maximum(rows, 1), 1), TILING.most_splits)
    rank = tl.program_id(0) // HEADS.kv // splits
    split = tl.program_id(0) // HEADS.kv % splits
    row = tl.load(order + rank, rank < rows, 0)
    row_start = tl.load(starts + row)
    count = (tl.load(starts + row + 1) - row_start).to(tl.int32)
    position = tl.load(positions + row_start).to(tl.int32)
    pages = table + tl.load(slots + row_start) * table_stride
    first_key = first_visible(position, HEADS) if HEADS.window else 0
    parts = 0
    if shared is not None:
        first_key, parts, location = row_prefix(shared, row, HEADS, PREFIX_TILING)
    key_end = position + count
    base = first_key // KEYS * KEYS
    shortest = tl.minimum(tl.cdiv(key_end - base, TILING.merged_splits), LONG_SPAN)
    span = tl.maximum(tl.cdiv(tl.maximum(tl.cdiv(key_end - base, splits), shortest), KEYS), 1) * KEYS
    used_splits = tl.maximum(tl.cdiv(key_end - base, span), tl.minimum(splits, parts))
    pdl_wait(USE_PDL)
    if (rank >= rows) | (count * HEADS.group > TILING.queries) | (split >= used_splits):
        return

    indices = tl.arange(0, TILING.queries)
    real = indices < count * HEADS.group
    heads = query_heads(row_start + indices // HEADS.group, indices, kv_head, HEADS)
    tile = load_queries(queries, heads, real, HEADS, HEAD)
    state = start_softmax(TILING.queries, HEAD)
    if shared is not None:
        state = resume(state, prefix_partials, location, indices, real, kv_head, (split, parts, used_splits), HEADS)
    start = base + split * span
    cache = (keys, values, pages, kv_head)
    end = tl.minimum(start + span, key_end)
    further = _further(ahead, row_start, count, indices, HEADS)
    reach = (position + _last_seen(indices, count, HEADS), first_key, key_end, further)
    state = fold_keys(state, tile, reach, cache, start, end, scale, HEADS, KEYS)
    if TILING.most_splits > 1:  # noqa: SIM102
        if used_splits > 1:
            # Each split leaves its state in memory, and whichever arrives last merges them all.
            first_partial = (kv_head * TILING.budget + rank * splits) * TILING.queries
            store_softmax(state, partials, first_partial + split * TILING.queries + indices, real)
            tl.debug_barrier()
            arrival = arrivals + rank * HEADS.kv + kv_head
            if tl.atomic_add(arrival, 1, sem="acq_rel") == used_splits - 1:
                tl.store(arrival, 0)
                _merge_splits(
                    output, sinks, cache_scales, partials, first_partial, used_splits, row_start, count, kv_head,
                    HEADS, TILING, HEAD,
                )  # fmt: skip
            return
    finish_softmax(state, output, sinks, cache_scales, heads, real, HEADS)


@triton.jit
def _merge_splits(
    output: tl.tensor,
    sinks: tl.tensor,
    cache_scales: tl.tensor,
    partials: tl.tuple,
    first_partial: tl.tensor,
    used_splits: tl.tensor,
    row_start: tl.tensor,
    count: tl.tensor,
    kv_head: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    """Many splits of a few queries at once, since this is the one part that nothing else runs beside."""
    MERGE_QUERIES: tl.constexpr = TILING.merged_queries
    sums, vectors = partials
    for first in range(0, count * HEADS.group, MERGE_QUERIES):
        indices = first + tl.arange(0, MERGE_QUERIES)
        real = indices < count * HEADS.group
        merged = start_softmax(MERGE_QUERIES, HEAD)
        for first_split in range(0, used_splits, TILING.merged_splits):
            splits = first_split + tl.arange(0, TILING.merged_splits)[:, None]
            offsets = first_partial + splits * TILING.queries + indices[None, :]
            written = (splits < used_splits) & real[None, :]
            bests = tl.load(sums + offsets * 2, written, LOWEST, cache_modifier=".cg")
            totals = tl.load(sums + offsets * 2 + 1, written, 0.0, cache_modifier=".cg")
            elements = vectors + offsets[:, :, None] * HEAD + tl.arange(0, HEAD)[None, None, :]
            weighted = tl.load(elements, written[:, :, None], 0.0, cache_modifier=".cg")
            best = tl.max(bests, 0)
            shares = tl.exp2(bests - best[None, :])
            merged = join_softmax(merged, (best, tl.sum(totals * shares, 0), tl.sum(weighted * shares[:, :, None], 0)))
        heads = query_heads(row_start + indices // HEADS.group, indices, kv_head, HEADS)
        finish_softmax(merged, output, sinks, cache_scales, heads, real, HEADS)


@triton.jit(do_not_specialize=["rows"])
def prefill_attention_kernel(
    output: tl.tensor,
    sinks: tl.tensor,
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    shared: tl.tuple,
    prefix_partials: tl.tuple,
    scale: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    ahead: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    expanded: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    PREFIX_TILING: tl.constexpr,
    DECODE_QUERIES: tl.constexpr,
    HEAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Programs are numbered by tile, then KV head. The last tile comes first, since it has the most keys."""
    KEYS: tl.constexpr = TILING.keys
    kv_head = tl.program_id(0) % HEADS.kv
    scale = with_key_scale(scale, cache_scales, kv_head, HEADS)
    number = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS.kv
    row, first_query, tiles = find_tile(starts, rows, number, HEADS.group, DECODE_QUERIES, TILING.queries)
    pdl_wait(USE_PDL)
    if number >= tiles:
        return
    row_start = tl.load(starts + row)
    if expanded is not None:  # noqa: SIM102
        if tl.load(expanded + row_start) >= 0:
            return

    count = (tl.load(starts + row + 1) - row_start).to(tl.int32)
    size = count * HEADS.group
    position = tl.load(positions + row_start).to(tl.int32)
    indices = first_query + tl.arange(0, TILING.queries)
    real = indices < size
    heads = query_heads(row_start + indices // HEADS.group, indices, kv_head, HEADS)
    tile = load_queries(queries, heads, real, HEADS, HEAD)
    earliest = position + _last_seen(first_query, count, HEADS)
    last_query = tl.minimum(first_query + TILING.queries, size) - 1
    key_end = position + _last_seen(last_query, count, HEADS) + _further(ahead, row_start, count, last_query, HEADS) + 1
    first_key = first_visible(earliest, HEADS) if HEADS.window else 0
    further = _further(ahead, row_start, count, indices, HEADS)
    reach = (position + _last_seen(indices, count, HEADS), first_key, key_end, further)
    cache = (keys, values, table + tl.load(slots + row_start) * table_stride, kv_head)

    # Every query of the tile sees every key from `plain_start` to `plain_end`, so those need no mask.
    state = start_softmax(TILING.queries, HEAD)
    plain_start = 0
    plain_end = (earliest + 1) // KEYS * KEYS
    if shared is not None:
        plain_start, parts, location = row_prefix(shared, row, HEADS, PREFIX_TILING)
        state = resume(state, prefix_partials, location, indices, real, kv_head, (0, parts, 1), HEADS)
    if HEADS.window:
        plain_start = tl.minimum(tl.cdiv(first_visible(key_end - 1, HEADS), KEYS) * KEYS, plain_end)
        state = fold_keys(state, tile, reach, cache, first_key // KEYS * KEYS, plain_start, scale, HEADS, KEYS)
    state = fold_keys(state, tile, None, cache, plain_start, plain_end, scale, HEADS, KEYS)
    state = fold_keys(state, tile, reach, cache, plain_end, key_end, scale, HEADS, KEYS)
    finish_softmax(state, output, sinks, cache_scales, heads, real, HEADS)
