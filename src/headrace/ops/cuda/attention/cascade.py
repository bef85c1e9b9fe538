"""Cascade attention: the queries of rows that share a prefix form tiles, so its keys are read once for them all.

The softmax states are left in memory, and each row resumes from them. With few tiles, the keys are split as well.
"""

import triton
import triton.language as tl

from headrace.ops.cuda.attention.layout import find_tile, load_queries, query_heads
from headrace.ops.cuda.attention.softmax import fold_keys, merge_softmax, start_softmax, store_softmax, with_key_scale
from headrace.ops.cuda.pdl import pdl_wait

FEWEST_BLOCKS = tl.constexpr(4)  # in a split; with fewer, its state costs more than its keys


@triton.jit
def _splits(shared: tl.tuple, HEADS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    groups = tl.load(shared.live_groups)
    tiles = tl.maximum(tl.cdiv(tl.load(shared.starts + groups) * HEADS.group, TILING.queries), tl.maximum(groups, 1))
    return tl.minimum(tl.maximum(TILING.budget // tiles.to(tl.int32), 1), TILING.most_splits)


@triton.jit
def _split_prefix(length: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """A prefix's keys in whole blocks, the keys of one part, and the number of parts."""
    blocks = length.to(tl.int32) // KEYS
    span = tl.maximum(tl.cdiv(blocks, splits), FEWEST_BLOCKS)
    return blocks * KEYS, span * KEYS, tl.cdiv(blocks, span)


@triton.jit
def row_prefix(shared: tl.tuple, row: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """How many of a row's keys are folded already, in how many parts, and what `resume` needs to find those."""
    splits = _splits(shared, HEADS, TILING)
    length, _, parts = _split_prefix(tl.load(shared.row_lengths + row), splits, TILING.keys)
    return length, parts, (tl.load(shared.row_offsets + row).to(tl.int32) * HEADS.group, splits)


@triton.jit
def resume(
    state: tl.tuple,
    partials: tl.tuple,
    location: tl.tuple,
    indices: tl.tensor,
    real: tl.tensor,
    kv_head: tl.tensor,
    parts: tl.tuple,
    HEADS: tl.constexpr,
) -> tl.tuple:
    """Merges in a range of the prefix's parts, for the row's queries at `indices`."""
    first_query, splits = location
    for part in range(parts[0], parts[1], parts[2]):
        state = merge_softmax(state, partials, ((first_query + indices) * splits + part) * HEADS.kv + kv_head, real)
    return state


@triton.jit
def cascade_attention_kernel(
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    shared: tl.tuple,
    partials: tl.tuple,
    scale: tl.tensor,
    cache_scales: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    HEAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The programs of a KV head take turns at its items, which are numbered by tile and then by split."""
    kv_head = tl.program_id(0) % HEADS.kv
    scale = with_key_scale(scale, cache_scales, kv_head, HEADS)
    groups = tl.load(shared.live_groups).to(tl.int32)
    splits = _splits(shared, HEADS, TILING)
    tiles = find_tile(shared.starts, groups, 0, HEADS.group, 0, TILING.queries)[2]
    pdl_wait(USE_PDL)
    for item in range(tl.program_id(0) // HEADS.kv, tiles * splits, tl.num_programs(0) // HEADS.kv):
        found = find_tile(shared.starts, groups, item // splits, HEADS.group, 0, TILING.queries)
        group = found[0]
        part = item % splits
        length, span, parts = _split_prefix(tl.load(shared.lengths + group), splits, TILING.keys)
        if part < parts:
            first_token = tl.load(shared.starts + group).to(tl.int32)
            indices = first_token * HEADS.group + found[1] + tl.arange(0, TILING.queries)
            real = indices < tl.load(shared.starts + group + 1) * HEADS.group
            tokens = tl.load(shared.tokens + indices // HEADS.group, real, 0)
            tile = load_queries(queries, query_heads(tokens, indices, kv_head, HEADS), real, HEADS, HEAD)
            pages = table + tl.load(slots + tl.load(shared.tokens + first_token)) * table_stride
            state = fold_keys(
                start_softmax(TILING.queries, HEAD), tile, None, (keys, values, pages, kv_head),
                part * span, tl.minimum(part * span + span, length), scale, HEADS, TILING.keys,
            )  # fmt: skip
            store_softmax(state, partials, (indices * splits + part) * HEADS.kv + kv_head, real)
