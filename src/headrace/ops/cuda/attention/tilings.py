"""The tile sizes of the Triton kernels for cascade, decode and prefill attention."""

from functools import cache
from typing import Any, NamedTuple

from headrace.ops.cuda.attention.layout import Heads
from headrace.ops.cuda.gpu import SMALLEST_DOT, Gpu, next_power_of_two

TILE_BYTES = 16384  # of keys, so that two stages of keys and values fit in any GPU's shared memory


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

    def options(self, gpu: Gpu) -> dict[str, Any]:
        """For Triton's launch. Its AMD backend refuses `maxnreg`, even as None."""
        registers = {"maxnreg": self.registers} if self.registers else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **registers, **gpu.pdl}


class Tilings(NamedTuple):
    cascade: Tiling
    decode: Tiling
    prefill: Tiling


@cache
def choose_tilings(
    gpu: Gpu, heads: Heads, itemsize: int, batch_invariant: bool, short_rows: int = 1, fp8_cache: bool = False
) -> Tilings:
    """Only the decode kernel splits keys, so its tile holds a row of `short_rows` tokens where it can."""
    side = max(SMALLEST_DOT, min(64, TILE_BYTES // (padded(heads.value_size) * itemsize)))
    budget = max(1, 2 * gpu.num_sms // heads.kv)
    warps = 8 if heads.value_size > 256 else 4  # for the registers that their sums take
    mla = Tiling(SMALLEST_DOT, 32, 4, 3) if heads.latent and (side, itemsize) == (SMALLEST_DOT, 2) else None
    if batch_invariant:  # one tile for all, since the order of a row's sums follows from the tile's layout
        tiling = (mla or Tiling(max(side, padded(heads.group)), side, warps))._replace(budget=budget)
        return Tilings(tiling, tiling, tiling)
    square = Tiling(side, side, warps)
    if mla and gpu.tma:  # on Blackwell, Triton takes more shared memory for the same tile
        square = Tiling(64, 32 if gpu.blackwell else 64, warps)
    # Two such programs just fit an SM's registers, so one multiplies while the other takes its softmax.
    paired = Tiling(128, 64, warps=8, registers=128) if gpu.hopper and (side, itemsize) == (64, 2) else None
    # Where reading is the cost, small blocks and a deep pipeline keep the most reads in flight.
    pipeline = (2, 7) if side > SMALLEST_DOT else (warps, 3 if itemsize == 2 else 1)
    decode = Tiling(padded(heads.group), SMALLEST_DOT, *pipeline, most_splits=48, budget=4 * budget)
    if mla:  # a state is so large that few splits pay
        decode = mla._replace(most_splits=16, budget=budget, merged_splits=8)
    elif heads.value_size > 128:
        decode = decode._replace(merged_queries=1)
    elif side == 64 and (queries := min(side, padded(heads.group * short_rows))) > decode.queries:
        decode = decode._replace(queries=queries, warps=queries // SMALLEST_DOT)
    elif fp8_cache and decode.queries == SMALLEST_DOT and itemsize == 2:  # each warp would convert every key
        decode = decode._replace(warps=1)
    return Tilings(square._replace(most_splits=16, budget=budget), decode, paired or square)


def padded(side: int) -> int:
    return max(SMALLEST_DOT, next_power_of_two(side))
