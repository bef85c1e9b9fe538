"""Sparse attention and its indexer: each token gives all its keys a cheap score, and attends to the top k."""

import math
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from msgspec.structs import replace
from torch import Tensor

from headrace.ops.cuda.attention.call import heads_of, query_parts, storage_of
from headrace.ops.cuda.attention.layout import find_entries, first_visible, load_queries, locate_heads, query_heads
from headrace.ops.cuda.attention.softmax import (
    finish_softmax,
    fold_block,
    fold_keys,
    load_block,
    start_softmax,
    with_key_scale,
)
from headrace.ops.cuda.attention.tilings import choose_tilings, padded
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.custom.sparse_attention import SparseAttentionOps
from headrace.ops.types import Batch, PagedCache

if TYPE_CHECKING:
    from headrace.ops.cuda.ops import CudaOps

SELECTING_TOKENS = 128  # at once, since each needs memory for a rank for every key of the longest context


class CudaSparseAttentionOps(SparseAttentionOps):
    ops: "CudaOps"

    def select_keys(self, queries: Tensor, weights: Tensor, budget: int, cache: PagedCache, batch: Batch) -> Tensor:
        gpu, (tokens, heads) = self.ops.gpu, weights.shape
        if not cache.layout.head_size:
            as_keys = replace(cache.layout, head_size=cache.layout.value_size, values_in_keys=False)
            cache = cache._replace(keys=cache.values, layout=as_keys)
        (keys, _, *table), stride = storage_of(cache), cache.layout.stride
        selected = queries.new_empty(tokens, budget, dtype=torch.int32)
        ranks = selected.new_empty(
            min(tokens, SELECTING_TOKENS), cache.table.shape[1] * cache.layout.page_entries(cache.page_size)
        )
        for first in range(0, tokens, SELECTING_TOKENS):
            count = min(SELECTING_TOKENS, tokens - first)
            score_keys_kernel[(count, max(1, 2 * gpu.num_sms // count))](
                ranks, ranks.stride(0), queries, weights, keys, *table, batch.slots, batch.positions, first,
                heads_of(cache, heads), budget, padded(heads), 64, num_stages=2, **gpu.pdl,
            )  # fmt: skip
            select_keys_kernel[(count,)](
                selected, ranks, ranks.stride(0), batch.positions, first, stride, budget, 4096,
                num_warps=16, **gpu.pdl,
            )  # fmt: skip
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
        gpu, parts = self.ops.gpu, query_parts(queries, latent_queries, cache)
        count, listed = parts[-1].shape[1] // cache.layout.value_size, compressed or cache
        heads = heads_of(listed, count)
        tiling = choose_tilings(gpu, heads, parts[0].itemsize, False).decode
        output = torch.empty_like(parts[-1])
        sparse_attention_kernel[(len(output) * heads.kv,)](
            output, sinks, parts, storage_of(cache) if compressed else None, storage_of(listed), batch.slots,
            batch.positions, selected, scale * math.log2(math.e), cache.scales, heads_of(cache, count), heads, tiling,
            0 if selected is None else selected.shape[1], padded(heads.value_size), **tiling.options(gpu),
        )  # fmt: skip
        return output


@triton.jit
def _entries(pages: tl.tensor, numbers: tl.tensor, real: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """As `load_block` takes them."""
    return find_entries(pages, numbers, real, HEADS.page_size, HEADS.stride)[:, None], 0


@triton.jit(do_not_specialize=["first_token"])
def score_keys_kernel(
    ranks: tl.tensor,
    ranks_stride: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    HEADS: tl.constexpr,
    BUDGET: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The programs of a token take turns at its blocks of keys. Ranks are words in the same order as the floats."""
    token = first_token + tl.program_id(0).to(tl.int64)
    end = (tl.load(positions + token).to(tl.int32) + 1) // HEADS.stride
    pages = table + tl.load(slots + token) * table_stride
    members = tl.arange(0, QUERIES)
    heads = token * HEADS.group + members
    pdl_wait(USE_PDL)
    if end <= BUDGET:
        return
    offsets, inside = locate_heads(heads, members < HEADS.group, HEADS.key_size, HEADS.padded_key)
    tile = tl.load(queries + offsets, inside, 0.0)
    head_weights = tl.load(weights + heads, members < HEADS.group, 0.0).to(tl.float32)
    for block in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        numbers = block + tl.arange(0, KEYS)
        entries = _entries(pages, numbers, numbers < end, HEADS)
        key = load_block(keys, entries, numbers < end, HEADS.key_size, HEADS.padded_key).to(tile.dtype)
        scores = tl.maximum(tl.dot(tile, tl.trans(key), input_precision="ieee"), 0.0)
        bits = tl.sum(scores * head_weights[:, None], 0).to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        tl.store(ranks + tl.program_id(0).to(tl.int64) * ranks_stride + numbers, ordered, numbers < end)


@triton.jit
def _count_above(ranks: tl.tensor, end: tl.tensor, least: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    counts = tl.zeros([BLOCK], tl.int32)
    for first in range(0, end, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        counts += ((tl.load(ranks + offsets, offsets < end) > least) & (offsets < end)).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["first_token"])
def select_keys_kernel(
    selected: tl.tensor,
    ranks: tl.tensor,
    ranks_stride: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    STRIDE: tl.constexpr,
    BUDGET: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token. It finds the rank of the last key that fits the budget by bisection."""
    token = first_token + tl.program_id(0).to(tl.int64)
    end = (tl.load(positions + token).to(tl.int32) + 1) // STRIDE
    ranks += tl.program_id(0).to(tl.int64) * ranks_stride
    pdl_wait(USE_PDL)
    last = tl.full([], -(2**31), tl.int64)
    step = tl.full([], 2**31, tl.int64)
    for _ in range(tl.where(end > BUDGET, 32, 0)):
        last += tl.where(_count_above(ranks, end, last + step - 1, BLOCK) >= BUDGET, step, 0)
        step //= 2
    ties = BUDGET - _count_above(ranks, end, last, BLOCK)
    count = 0
    for first in range(0, end, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        rank = tl.load(ranks + offsets, offsets < end)
        tied = (rank == last).to(tl.int32)
        taken = (offsets < end) & ((end <= BUDGET) | (rank > last) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties)))
        tl.store(selected + token * BUDGET + count + tl.cumsum(taken.to(tl.int32), 0) - 1, offsets, taken)
        count += tl.sum(taken.to(tl.int32))
        ties -= tl.sum(tied)


@triton.jit
def sparse_attention_kernel(
    output: tl.tensor,
    sinks: tl.tensor,
    queries: tl.tuple,
    recent: tl.tuple,
    listed: tl.tuple,
    slots: tl.tensor,
    positions: tl.tensor,
    selected: tl.tensor,
    scale: tl.tensor,
    cache_scales: tl.tensor,
    RECENT: tl.constexpr,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    BUDGET: tl.constexpr,
    HEAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and KV head. It sees its window of `recent`, and all of `listed` unless `selected`."""
    token = (tl.program_id(0) // HEADS.kv).to(tl.int64)
    kv_head = tl.program_id(0) % HEADS.kv
    scale = with_key_scale(scale, cache_scales, kv_head, HEADS)
    position = tl.load(positions + token).to(tl.int32)
    slot = tl.load(slots + token)
    members = tl.arange(0, TILING.queries)
    heads = query_heads(token, members, kv_head, HEADS)
    pdl_wait(USE_PDL)
    tile = load_queries(queries, heads, members < HEADS.group, HEADS, HEAD)
    state = start_softmax(TILING.queries, HEAD)
    if recent is not None:
        first = first_visible(position, RECENT)
        reach = (position + tl.zeros_like(members), first, position + 1, 0)
        window = (recent[0], recent[1], recent[2] + slot * recent[3], kv_head)
        start = first // TILING.keys * TILING.keys
        state = fold_keys(state, tile, reach, window, start, position + 1, scale, RECENT, TILING.keys)
    keys, values, table, table_stride = listed
    count = (position + 1) // HEADS.stride
    if selected is not None:
        count = tl.minimum(count, BUDGET)
    for block in range(0, count, TILING.keys):
        numbers = block + tl.arange(0, TILING.keys)
        real = numbers < count
        if selected is not None:
            numbers = tl.load(selected + token * BUDGET + numbers, real, 0)
        entries = _entries(table + slot * table_stride, numbers, real, HEADS)
        state = fold_block(state, tile, keys, values, entries, real, real[None, :], None, scale, HEADS)
    finish_softmax(state, output, sinks, cache_scales, heads, members < HEADS.group, HEADS)
