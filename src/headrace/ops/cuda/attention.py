"""Paged attention. A program takes one KV head, and a tile of the queries that share it.

A row of n tokens has n * GROUP such queries, numbered token by token. If they fit one small tile the row is narrow,
as in decoding: reading the cache is the cost, so its keys are split over several programs when rows are few. Other
rows are wide, and are cut into large tiles. Both kernels find their rows and lengths in device memory, so one graph
serves any mix of rows.
"""

import triton
import triton.language as tl

from headrace.ops.cuda.chain import await_inputs

LOWEST = tl.constexpr(-1e30)  # a finite start for the running maximum, so that a fully masked tile makes no NaN
MERGE_QUERIES = tl.constexpr(4)


@triton.jit
def _fold_keys(
    state: tl.tuple,
    tile: tl.tuple,
    cache: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
) -> tl.tuple:
    """Folds the keys from `start` to `end` into an online softmax. `scale` includes the change to base 2."""
    best, total, weighted = state
    queries, query_positions, first_key, key_end = tile
    keys, values, pages = cache
    elements = tl.arange(0, BLOCK_HEAD)[None, :]
    for block in range(start, end, BLOCK_KEYS):
        positions = block + tl.arange(0, BLOCK_KEYS)
        inside = elements < HEAD_SIZE
        if MASKED:
            reachable = (positions >= first_key) & (positions < key_end)
            page = tl.load(pages + positions // PAGE_SIZE, reachable, 0)
            inside = inside & reachable[:, None]
        else:
            page = tl.load(pages + positions // PAGE_SIZE)
        offsets = (page.to(tl.int64) * (KV_HEADS * PAGE_SIZE) + positions % PAGE_SIZE)[:, None] * HEAD_SIZE + elements
        if MASKED or HEAD_SIZE != BLOCK_HEAD:
            key = tl.load(keys + offsets, inside, 0.0)
            value = tl.load(values + offsets, inside, 0.0)
        else:
            key = tl.load(keys + offsets)
            value = tl.load(values + offsets)

        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if MASKED:
            distance = query_positions[:, None] - positions[None, :]
            visible = distance >= 0
            if WINDOW:
                visible = visible & (distance < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        best = new_best
    return best, total, weighted


@triton.jit
def _locate(
    row_start: tl.tensor,
    indices: tl.tensor,
    kv_head: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
) -> tl.tensor:
    """The offsets, [queries, BLOCK_HEAD], of a row's queries in the input and the output."""
    heads = ((row_start + indices // GROUP) * KV_HEADS + kv_head) * GROUP + indices % GROUP
    return heads[:, None] * HEAD_SIZE + tl.arange(0, BLOCK_HEAD)[None, :]


@triton.jit
def _start_softmax(BLOCK_QUERIES: tl.constexpr, BLOCK_HEAD: tl.constexpr) -> tl.tuple:
    best = tl.full([BLOCK_QUERIES], LOWEST, tl.float32)
    return best, tl.zeros([BLOCK_QUERIES], tl.float32), tl.zeros([BLOCK_QUERIES, BLOCK_HEAD], tl.float32)


@triton.jit
def narrow_attention_kernel(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    scale: tl.tensor,
    live_rows: tl.tensor,
    partial_outputs: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    SPLIT_BUDGET: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Programs are numbered by row, then split, then KV head. The rows share SPLIT_BUDGET splits."""
    kv_head = tl.program_id(0) % KV_HEADS
    item = tl.program_id(0) // KV_HEADS
    await_inputs(CHAINED)
    rows = tl.load(live_rows).to(tl.int32)
    splits = tl.minimum(tl.maximum(SPLIT_BUDGET // tl.maximum(rows, 1), 1), MAX_SPLITS)
    row = item // splits
    split = item % splits
    if row >= rows:
        return
    row_start = tl.load(starts + row)
    count = (tl.load(starts + row + 1) - row_start).to(tl.int32)
    if count * GROUP > BLOCK_QUERIES:
        return
    position = tl.load(positions + row_start).to(tl.int32)
    slot = tl.load(slots + row_start)
    first_key = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    key_end = position + count
    base = first_key // BLOCK_KEYS * BLOCK_KEYS
    span = tl.cdiv(key_end - base, splits * BLOCK_KEYS) * BLOCK_KEYS
    used_splits = tl.cdiv(key_end - base, span)
    if split >= used_splits:
        return

    indices = tl.arange(0, BLOCK_QUERIES)
    elements = tl.arange(0, BLOCK_HEAD)
    real = indices < count * GROUP
    inside = real[:, None] & (elements < HEAD_SIZE)[None, :]
    offsets = _locate(row_start, indices, kv_head, GROUP, KV_HEADS, HEAD_SIZE, BLOCK_HEAD)
    tile = (tl.load(queries + offsets, inside, 0.0), position + indices // GROUP, first_key, key_end)
    head = kv_head * PAGE_SIZE * HEAD_SIZE
    cache = (keys + head, values + head, table + slot * table_stride)
    start = base + split * span
    best, total, weighted = _fold_keys(
        _start_softmax(BLOCK_QUERIES, BLOCK_HEAD), tile, cache, start, tl.minimum(start + span, key_end), scale,
        True, WINDOW, KV_HEADS, HEAD_SIZE, PAGE_SIZE, BLOCK_KEYS, BLOCK_HEAD,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)  # a query may see none of a split's keys
    if used_splits == 1:
        tl.store(output + offsets, weighted / total[:, None], inside)
        return

    # Each split leaves its result in memory, and whichever arrives last merges them all.
    first_partial = (kv_head * SPLIT_BUDGET + row * splits) * BLOCK_QUERIES
    mine = first_partial + split * BLOCK_QUERIES + indices
    tl.store(partial_outputs + mine[:, None] * BLOCK_HEAD + elements[None, :], weighted / total[:, None], real[:, None])
    tl.store(partial_sums + mine, best + tl.log2(total), real)
    tl.debug_barrier()
    arrival = arrivals + row * KV_HEADS + kv_head
    if tl.atomic_add(arrival, 1, sem="acq_rel") < used_splits - 1:
        return
    tl.store(arrival, 0)
    others = tl.arange(0, MAX_SPLITS)[:, None]
    for first in range(0, count * GROUP, MERGE_QUERIES):
        merged = first + tl.arange(0, MERGE_QUERIES)
        partials = first_partial + others * BLOCK_QUERIES + merged[None, :]  # [splits, queries]
        written = (others < used_splits) & (merged < count * GROUP)[None, :]
        sums = tl.load(partial_sums + partials, written, LOWEST, cache_modifier=".cg")
        parts = partial_outputs + partials[:, :, None] * BLOCK_HEAD + elements[None, None, :]
        shares = tl.exp2(sums - tl.max(sums, 0)[None, :])
        result = tl.sum(tl.load(parts, written[:, :, None], 0.0, cache_modifier=".cg") * shares[:, :, None], 0)
        tl.store(
            output + _locate(row_start, merged, kv_head, GROUP, KV_HEADS, HEAD_SIZE, BLOCK_HEAD),
            result / tl.sum(shares, 0)[:, None],
            (merged < count * GROUP)[:, None] & (elements < HEAD_SIZE)[None, :],
        )


@triton.jit(do_not_specialize=["rows"])
def wide_attention_kernel(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    NARROW_QUERIES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Programs are numbered by tile, then KV head. The last tile comes first, since it has the most keys."""
    kv_head = tl.program_id(0) % KV_HEADS
    tile_index = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    await_inputs(CHAINED)
    row = 0
    tiles_before = 0
    tiles_seen = 0
    for first_row in range(0, rows, BLOCK_ROWS):
        candidates = first_row + tl.arange(0, BLOCK_ROWS)
        exists = candidates < rows
        sizes = (tl.load(starts + candidates + 1, exists, 0) - tl.load(starts + candidates, exists, 0)) * GROUP
        tiles = tl.where(sizes > NARROW_QUERIES, tl.cdiv(sizes, BLOCK_QUERIES), 0).to(tl.int32)
        passed = tiles_seen + tl.cumsum(tiles, 0) <= tile_index
        row += tl.sum(passed.to(tl.int32))
        tiles_before += tl.sum(tl.where(passed, tiles, 0))
        tiles_seen += tl.sum(tiles)
    if tile_index >= tiles_seen:
        return

    row_start = tl.load(starts + row)
    size = (tl.load(starts + row + 1) - row_start).to(tl.int32) * GROUP
    position = tl.load(positions + row_start).to(tl.int32)
    first_query = (tile_index - tiles_before) * BLOCK_QUERIES
    indices = first_query + tl.arange(0, BLOCK_QUERIES)
    inside = (indices < size)[:, None] & (tl.arange(0, BLOCK_HEAD) < HEAD_SIZE)[None, :]
    offsets = _locate(row_start, indices, kv_head, GROUP, KV_HEADS, HEAD_SIZE, BLOCK_HEAD)
    earliest = position + first_query // GROUP
    key_end = position + (tl.minimum(first_query + BLOCK_QUERIES, size) - 1) // GROUP + 1
    first_key = tl.maximum(earliest - WINDOW + 1, 0) if WINDOW else 0
    tile = (tl.load(queries + offsets, inside, 0.0), position + indices // GROUP, first_key, key_end)
    head = kv_head * PAGE_SIZE * HEAD_SIZE
    cache = (keys + head, values + head, table + tl.load(slots + row_start) * table_stride)

    # Every query of the tile sees every key from `plain_start` to `plain_end`, so those need no mask.
    state = _start_softmax(BLOCK_QUERIES, BLOCK_HEAD)
    plain_start = 0
    plain_end = (earliest + 1) // BLOCK_KEYS * BLOCK_KEYS
    if WINDOW:
        plain_start = tl.minimum(tl.cdiv(tl.maximum(key_end - WINDOW, 0), BLOCK_KEYS) * BLOCK_KEYS, plain_end)
        state = _fold_keys(
            state, tile, cache, first_key // BLOCK_KEYS * BLOCK_KEYS, plain_start, scale,
            True, WINDOW, KV_HEADS, HEAD_SIZE, PAGE_SIZE, BLOCK_KEYS, BLOCK_HEAD,
        )  # fmt: skip
    state = _fold_keys(
        state, tile, cache, plain_start, plain_end, scale,
        False, WINDOW, KV_HEADS, HEAD_SIZE, PAGE_SIZE, BLOCK_KEYS, BLOCK_HEAD,
    )  # fmt: skip
    _, total, weighted = _fold_keys(
        state, tile, cache, plain_end, key_end, scale,
        True, WINDOW, KV_HEADS, HEAD_SIZE, PAGE_SIZE, BLOCK_KEYS, BLOCK_HEAD,
    )  # fmt: skip
    tl.store(output + offsets, weighted / tl.maximum(total, 1e-30)[:, None], inside)
