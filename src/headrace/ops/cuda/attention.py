"""Chooses the tiles of the three attention kernels, and launches them."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.ops.cuda.gpu import SMALLEST_DOT, Gpu, next_power_of_two
from headrace.ops.cuda.layout import Heads
from headrace.ops.cuda.prefixes import prefix_attention_kernel
from headrace.ops.cuda.rows import narrow_attention_kernel, wide_attention_kernel
from headrace.ops.interface import Batch, PagedCache

TILE_BYTES = 16384  # of keys, so that two stages of keys and values fit in any GPU's shared memory
MOST_PROGRAMS = 4096  # that narrow rows are split into
FEWEST_SHARING_ROWS = 4  # a smaller batch would lose more by one more launch than it could gain


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int = 4
    stages: int = 2
    most_splits: int = 1
    budget: int = 1  # keys are split until a KV head has about this many programs
    registers: int | None = None  # the most for a thread


class Tilings(NamedTuple):
    prefix: Tiling
    narrow: Tiling
    wide: Tiling


@cache
def choose_tilings(gpu: Gpu, heads: Heads, itemsize: int, batch_invariant: bool) -> Tilings:
    side = max(SMALLEST_DOT, min(64, TILE_BYTES // (_padded(heads.size) * itemsize)))
    budget = max(1, 2 * gpu.processors // heads.kv)
    if batch_invariant:  # one tile for all, since the order of a row's sums follows from the tile's layout
        tiling = Tiling(max(side, _padded(heads.group)), side, budget=budget)
        return Tilings(tiling, tiling, tiling)
    # Two such programs just fit a processor's registers, so one multiplies while the other takes its softmax.
    paired = Tiling(128, 64, warps=8, registers=128) if gpu.hopper and (side, itemsize) == (64, 2) else None
    # Where reading is the cost, small blocks and a deep pipeline keep the most reads in flight.
    stages = 7 if side > SMALLEST_DOT else 2
    return Tilings(
        prefix=Tiling(side, side, most_splits=16, budget=budget),
        narrow=Tiling(_padded(heads.group), SMALLEST_DOT, 2, stages, most_splits=48, budget=4 * budget),
        wide=paired or Tiling(side, side),
    )


class Attention:
    def __init__(self, gpu: Gpu, batch_invariant: bool) -> None:
        self._gpu = gpu
        self._batch_invariant = batch_invariant
        self._arrivals = torch.zeros(MOST_PROGRAMS, dtype=torch.int32, device=gpu.device)  # zero between launches

    def __call__(self, queries: Tensor, scale: float, cache: PagedCache, batch: Batch) -> Tensor:
        spec, tokens, rows = cache.spec, queries.shape[0], batch.order.shape[0]
        group = queries.shape[1] // (spec.heads * spec.head_size)
        heads = Heads(spec.heads, group, spec.head_size, cache.page_size, spec.window or 0)
        head = _padded(spec.head_size)
        prefix, narrow, wide = choose_tilings(self._gpu, heads, cache.keys.itemsize, self._batch_invariant)
        output = torch.empty_like(queries)

        shared = prefix_partials = None
        if rows >= FEWEST_SHARING_ROWS and not heads.window:
            shared = batch.shared
            prefix_partials = self._partials(max(prefix.budget * prefix.queries, len(shared.tokens) * group), heads)
        storage = (cache.keys, cache.values, cache.table, cache.table.stride(0))
        common = (*storage, batch.slots, shared, prefix_partials, scale * math.log2(math.e))
        if shared:
            prefix_attention_kernel[(prefix.budget * heads.kv,)](
                queries, *common, heads, prefix, head, **self._options(prefix)
            )

        narrow_attention_kernel[(max(rows, min(narrow.budget, rows * narrow.most_splits)) * heads.kv,)](
            output, queries, *common, batch.positions, batch.starts, batch.order,
            batch.live_rows, self._partials(narrow.budget * narrow.queries, heads), self._arrivals,
            heads, narrow, prefix, head, **self._options(narrow),
        )  # fmt: skip
        if batch.widest * group > narrow.queries:
            # Each wide row adds at most one partly filled tile.
            tiles = tokens * group // wide.queries + min(rows, tokens * group // (narrow.queries + 1))
            wide_attention_kernel[(tiles * heads.kv,)](
                output, queries, *common, batch.positions, batch.starts, rows,
                heads, wide, prefix, narrow.queries, head, **self._options(wide),
            )  # fmt: skip
        return output

    def _partials(self, queries: int, heads: Heads) -> tuple[Tensor, Tensor]:
        """Room for the softmax states of so many queries for each KV head."""
        shapes = ((queries * heads.kv, 2), (queries * heads.kv, _padded(heads.size)))
        sums, vectors = (torch.empty(shape, dtype=torch.float32, device=self._gpu.device) for shape in shapes)
        return sums, vectors

    def _options(self, tiling: Tiling) -> dict[str, Any]:
        return {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers, **self._gpu.chain}


def _padded(side: int) -> int:
    return max(SMALLEST_DOT, next_power_of_two(side))
