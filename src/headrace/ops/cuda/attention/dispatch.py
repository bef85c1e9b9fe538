"""Chooses the tilings of decode, prefill and cascade attention, and launches the kernels."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.ops.cuda.attention.cascade import cascade_attention_kernel
from headrace.ops.cuda.attention.indexer import score_keys_kernel, select_keys_kernel, sparse_attention_kernel
from headrace.ops.cuda.attention.layout import Heads
from headrace.ops.cuda.attention.paged import decode_attention_kernel, prefill_attention_kernel
from headrace.ops.cuda.fp8 import as_bytes
from headrace.ops.cuda.gpu import SMALLEST_DOT, Gpu, next_power_of_two
from headrace.ops.cuda.hopper.attention import PrefillAttention, supports
from headrace.ops.types import Batch, PagedCache, ScoreMod

TILE_BYTES = 16384  # of keys, so that two stages of keys and values fit in any GPU's shared memory
SELECTING_TOKENS = 128  # at once, since each needs memory for a rank for every key of the longest context
MOST_PROGRAMS = 4096  # that the decode kernel's rows are split into
ENDLESS_WINDOW = 1 << 30  # only in a layer with a window do the kernels mask the start of a row
FEWEST_SHARING_ROWS = 4  # a smaller batch would lose more by one more launch than it could gain


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int = 4
    stages: int = 2
    most_splits: int = 1
    budget: int = 1  # keys are split until a KV head has about this many programs
    registers: int | None = None  # the most for a thread
    merged_splits: int = 16  # splits that are merged at once
    merged_queries: int = 4  # queries that they are merged for at once


class Tilings(NamedTuple):
    cascade: Tiling
    decode: Tiling
    prefill: Tiling


@cache
def choose_tilings(
    gpu: Gpu, heads: Heads, itemsize: int, batch_invariant: bool, short_rows: int = 1, fp8_cache: bool = False
) -> Tilings:
    """Only the decode kernel splits keys, so its tile holds a row of `short_rows` tokens where it can."""
    side = max(SMALLEST_DOT, min(64, TILE_BYTES // (_padded(heads.value_size) * itemsize)))
    budget = max(1, 2 * gpu.num_sms // heads.kv)
    warps = 8 if heads.value_size > 256 else 4  # for the registers that their sums take
    mla = Tiling(SMALLEST_DOT, 32, 4, 3) if heads.latent and (side, itemsize) == (SMALLEST_DOT, 2) else None
    if batch_invariant:  # one tile for all, since the order of a row's sums follows from the tile's layout
        tiling = (mla or Tiling(max(side, _padded(heads.group)), side, warps))._replace(budget=budget)
        return Tilings(tiling, tiling, tiling)
    square = Tiling(64, 64, warps) if mla and gpu.tma else Tiling(side, side, warps)
    # Two such programs just fit an SM's registers, so one multiplies while the other takes its softmax.
    paired = Tiling(128, 64, warps=8, registers=128) if gpu.hopper and (side, itemsize) == (64, 2) else None
    # Where reading is the cost, small blocks and a deep pipeline keep the most reads in flight.
    pipeline = (2, 7) if side > SMALLEST_DOT else (warps, 3 if itemsize == 2 else 1)
    decode = Tiling(_padded(heads.group), SMALLEST_DOT, *pipeline, most_splits=48, budget=4 * budget)
    if mla:  # a state is so large that few splits pay
        decode = mla._replace(most_splits=16, budget=budget, merged_splits=8)
    elif heads.value_size > 128:
        decode = decode._replace(merged_queries=1)
    elif side == 64 and (queries := min(side, _padded(heads.group * short_rows))) > decode.queries:
        decode = decode._replace(queries=queries, warps=queries // SMALLEST_DOT)
    elif fp8_cache and decode.queries == SMALLEST_DOT and itemsize == 2:  # each warp would convert every key
        decode = decode._replace(warps=1)
    return Tilings(square._replace(most_splits=16, budget=budget), decode, paired or square)


class AttentionDispatch:
    def __init__(self, gpu: Gpu, batch_invariant: bool) -> None:
        self._gpu = gpu
        self._batch_invariant = batch_invariant
        self._arrivals = torch.zeros(MOST_PROGRAMS, dtype=torch.int32, device=gpu.device)  # zero between launches
        self.prefill = PrefillAttention(gpu) if gpu.wgmma and not batch_invariant else None

    def __call__(
        self, queries: tuple[Tensor, ...], sinks: Tensor | None, scale: float, cache: PagedCache, batch: Batch,
        score_mod: ScoreMod, short_rows: int, expanded: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """It leaves out the rows that `ExpandedMla` has chosen, in `expanded`."""
        tokens, rows = queries[0].shape[0], batch.order.shape[0]
        heads = _describe(cache, queries[-1].shape[1] // cache.spec.value_size)
        group, head = heads.group, _padded(heads.value_size)
        short_rows = short_rows if batch.widest > 1 else 1
        cascade, decode, prefill = choose_tilings(
            self._gpu, heads, queries[0].itemsize, self._batch_invariant, short_rows, cache.values.itemsize == 1
        )
        output = torch.empty_like(queries[-1])
        cap, slopes, sharpens_after = score_mod
        heads = heads._replace(cap=float(cap), sloped=slopes is not None, sharpens_after=sharpens_after)
        if slopes is not None:
            queries = (*queries, slopes)
        if sharpens_after:
            queries = (*queries, batch.positions)

        shared = prefix_partials = None
        if rows >= FEWEST_SHARING_ROWS and not (heads.window or heads.bidirectional):
            shared = batch.shared
            prefix_partials = self._partials(max(cascade.budget * cascade.queries, len(shared.tokens) * group), heads)
        common = (*_storage(cache), batch.slots, shared, prefix_partials, scale * math.log2(math.e), cache.scales)
        if shared:
            cascade_attention_kernel[(cascade.budget * heads.kv,)](
                queries, *common, heads, cascade, head, **self._options(cascade)
            )

        decode_attention_kernel[(max(rows, min(decode.budget, rows * decode.most_splits)) * heads.kv,)](
            output, sinks, queries, *common, batch.positions, batch.ahead, batch.starts, batch.order,
            batch.live_rows, self._partials(decode.budget * decode.queries, heads), self._arrivals,
            heads, decode, cascade, head, **self._options(decode),
        )  # fmt: skip
        if batch.widest * group <= decode.queries:
            return output
        if self.prefill and supports(heads, output.dtype, cache.values.dtype):
            self.prefill(output, queries[0], sinks, scale, cache, batch, heads, decode.queries)
        else:
            # Each prefill row adds at most one partly filled tile.
            tiles = tokens * group // prefill.queries + min(rows, tokens * group // (decode.queries + 1))
            prefill_attention_kernel[(tiles * heads.kv,)](
                output, sinks, queries, *common, batch.positions, batch.ahead, batch.starts, rows, expanded,
                heads, prefill, cascade, decode.queries, head, **self._options(prefill),
            )  # fmt: skip
        return output

    def sparse(
        self, queries: tuple[Tensor, ...], sinks: Tensor | None, scale: float, cache: PagedCache, batch: Batch,
        selected: Tensor | None, compressed: PagedCache | None,
    ) -> Tensor:  # fmt: skip
        count, listed = queries[-1].shape[1] // cache.spec.value_size, compressed or cache
        heads = _describe(listed, count)
        tiling = choose_tilings(self._gpu, heads, queries[0].itemsize, False).decode
        output = torch.empty_like(queries[-1])
        sparse_attention_kernel[(len(output) * heads.kv,)](
            output, sinks, queries, _storage(cache) if compressed else None, _storage(listed), batch.slots,
            batch.positions, selected, scale * math.log2(math.e), cache.scales, _describe(cache, count), heads, tiling,
            0 if selected is None else selected.shape[1], _padded(heads.value_size), **self._options(tiling),
        )  # fmt: skip
        return output

    def select_keys(self, queries: Tensor, weights: Tensor, budget: int, cache: PagedCache, batch: Batch) -> Tensor:
        tokens, heads = weights.shape
        if not cache.spec.head_size:
            cache = cache._replace(keys=cache.values, spec=replace(cache.spec, head_size=cache.spec.latent, latent=0))
        (keys, _, *table), stride = _storage(cache), cache.spec.stride
        selected = queries.new_empty(tokens, budget, dtype=torch.int32)
        ranks = selected.new_empty(
            min(tokens, SELECTING_TOKENS), cache.table.shape[1] * cache.spec.page_entries(cache.page_size)
        )
        for first in range(0, tokens, SELECTING_TOKENS):
            count = min(SELECTING_TOKENS, tokens - first)
            score_keys_kernel[(count, max(1, 2 * self._gpu.num_sms // count))](
                ranks, ranks.stride(0), queries, weights, keys, *table, batch.slots, batch.positions, first,
                _describe(cache, heads), budget, _padded(heads), 64, num_stages=2, **self._gpu.pdl,
            )  # fmt: skip
            select_keys_kernel[(count,)](
                selected, ranks, ranks.stride(0), batch.positions, first, stride, budget, 4096,
                num_warps=16, **self._gpu.pdl,
            )  # fmt: skip
        return selected

    def _partials(self, queries: int, heads: Heads) -> tuple[Tensor, Tensor]:
        """Buffers for the softmax states of `queries` queries for each KV head."""
        shapes = ((queries * heads.kv, 2), (queries * heads.kv, _padded(heads.value_size)))
        sums, vectors = (torch.empty(shape, dtype=torch.float32, device=self._gpu.device) for shape in shapes)
        return sums, vectors

    def _options(self, tiling: Tiling) -> dict[str, Any]:
        return {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers, **self._gpu.pdl}


def _storage(cache: PagedCache) -> tuple[Any, ...]:
    """Where there are no keys, kernels read nothing, but need a pointer."""
    keys = cache.keys if cache.spec.head_size else cache.values
    return as_bytes(keys), as_bytes(cache.values), cache.table, cache.table.stride(0)


def _describe(cache: PagedCache, query_heads: int) -> Heads:
    spec = cache.spec
    group = query_heads // spec.heads
    if spec.latent:
        group = max(size for size in range(1, SMALLEST_DOT + 1) if group % size == 0)
    window = spec.window or (ENDLESS_WINDOW if spec.skips_first else 0)
    return Heads(
        query_heads // group, group, spec.heads, spec.head_size, _padded(spec.head_size), spec.value_size,
        bool(spec.latent), cache.page_size, window, spec.chunked, spec.stride, spec.bidirectional, spec.skips_first,
    )  # fmt: skip


def _padded(side: int) -> int:
    return max(SMALLEST_DOT, next_power_of_two(side))
