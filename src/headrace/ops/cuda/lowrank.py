"""Low-rank corrections of a product, in two kernels. A program takes a tile of rows that have the same id.

The first product has so few outputs that its inputs are split among programs. The second adds the splits up, in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.chain import await_inputs
from headrace.ops.cuda.dense import tuning_tokens
from headrace.ops.cuda.elementwise import activate
from headrace.ops.cuda.gpu import SMALLEST_DOT, Gpu
from headrace.ops.cuda.layout import find_tile
from headrace.ops.cuda.products import Ending
from headrace.ops.operands import Correction
from headrace.ops.sizes import ceil_div, round_up

FEW_TOKENS = 1024  # with more, there are programs enough without splitting
MOST_SPLITS = 8
SHORTEST_SPLIT = 512
BLOCK_BYTES = 256  # of a row's inputs
WIDE = 4096  # outputs


class Cut(NamedTuple):
    """A correction's constants."""

    groups: int  # of rows: those without a correction, and those of each
    inputs: int
    rank: int
    outputs: int
    repeats: int  # the rows that share one of the inputs
    splits: int
    split_inputs: int
    block_rows: int
    block_inputs: int
    block_rank: int
    block_outputs: int


@triton.jit
def _find_rows(order: tl.tensor, starts: tl.tensor, tile: tl.tensor, CUT: tl.constexpr) -> tl.tuple:
    """The tile's id, or -1 if it is past the last tile, its rows, and which of those are real."""
    group, offset, tiles = find_tile(starts, CUT.groups, tile, 1, 0, CUT.block_rows)
    exists = tile < tiles
    places = tl.load(starts + group, exists, 0) + offset + tl.arange(0, CUT.block_rows)
    real = exists & (places < tl.load(starts + group + 1, exists, 0))
    return tl.where(exists, group, -1).to(tl.int64), tl.load(order + places, real, 0).to(tl.int64), real


@triton.jit
def shrink_kernel(
    low: tl.tensor,
    x: tl.tensor,
    down: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    CUT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`low` is [rows, splits, rank]. One program for each block of ranks, each split and each tile."""
    BLOCKS: tl.constexpr = CUT.rank // CUT.block_rank
    ranks = tl.program_id(0) % BLOCKS * CUT.block_rank + tl.arange(0, CUT.block_rank)
    split = tl.program_id(0) // BLOCKS % CUT.splits
    group, rows, real = _find_rows(order, starts, tl.program_id(0) // (BLOCKS * CUT.splits), CUT)
    await_inputs(CHAINED)
    if group <= 0:
        return
    lefts = x + (rows // CUT.repeats)[:, None] * CUT.inputs
    rights = down + ((group - 1) * CUT.rank + ranks)[:, None] * CUT.inputs
    sums = tl.zeros([rows.shape[0], ranks.shape[0]], tl.float32)
    for start in range(0, CUT.split_inputs, CUT.block_inputs):
        columns = (split * CUT.split_inputs + start + tl.arange(0, CUT.block_inputs))[None, :]
        left = tl.load(lefts + columns, real[:, None] & (columns < CUT.inputs), 0.0)
        right = tl.load(rights + columns, columns < CUT.inputs, 0.0)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    tl.store(low + (rows[:, None] * CUT.splits + split) * CUT.rank + ranks[None, :], sums, real[:, None])


@triton.jit
def _load_low(low: tl.tensor, rows: tl.tensor, real: tl.tensor, first: tl.tensor, CUT: tl.constexpr) -> tl.tensor:
    SPLITS: tl.constexpr = CUT.splits
    source = low + rows[:, None] * (SPLITS * CUT.rank) + first + tl.arange(0, CUT.block_rank)[None, :]
    total = tl.load(source, real[:, None], 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(source + split * CUT.rank, real[:, None], 0.0)
    return total


@triton.jit
def expand_kernel(
    result: tl.tensor,
    output: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    CUT: tl.constexpr,
    ENDING: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each block of the result's columns and each tile. Unless it is gated, that is `output`."""
    WIDTH: tl.constexpr = CUT.outputs // 2 if ENDING.gated else CUT.outputs
    BLOCKS: tl.constexpr = (WIDTH + CUT.block_outputs - 1) // CUT.block_outputs
    FIRST_WORKING: tl.constexpr = 0 if ENDING.gated or ENDING.activation != 0 else 1
    columns = tl.program_id(0) % BLOCKS * CUT.block_outputs + tl.arange(0, CUT.block_outputs)
    group, rows, real = _find_rows(order, starts, tl.program_id(0) // BLOCKS, CUT)
    await_inputs(CHAINED)
    if group < FIRST_WORKING:
        return
    inside = real[:, None] & (columns[None, :] < WIDTH)
    source = output + rows[:, None] * CUT.outputs + columns[None, :]
    weights = up + ((group - 1) * CUT.outputs + columns[:, None]) * CUT.rank + tl.arange(0, CUT.block_rank)[None, :]
    exists = (group > 0) & (columns[:, None] < WIDTH)
    sums = tl.load(source, inside, 0.0).to(tl.float32)
    if ENDING.gated:
        gated = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    for first in range(0, CUT.rank, CUT.block_rank):
        left = _load_low(low, rows, real & (group > 0), first, CUT).to(up.dtype.element_ty)
        sums = tl.dot(left, tl.trans(tl.load(weights + first, exists, 0.0)), sums, input_precision="ieee")
        if ENDING.gated:
            right = tl.load(weights + WIDTH * CUT.rank + first, exists, 0.0)
            gated = tl.dot(left, tl.trans(right), gated, input_precision="ieee")
    sums = activate(sums, ENDING.activation)
    if ENDING.gated:
        sums *= gated
    tl.store(result + rows[:, None] * WIDTH + columns[None, :], sums, inside)


def correct(
    gpu: Gpu, batch_invariant: bool, output: Tensor, x: Tensor, correction: Correction, ending: Ending
) -> Tensor:
    down, up, (ids, order, starts) = correction
    rows, rank = len(output), down.outputs
    result = output.new_empty(rows, up.outputs // 2) if ending.gated else output
    few, width, block_inputs = (
        batch_invariant or tuning_tokens(ids) <= FEW_TOKENS,
        result.shape[1],
        BLOCK_BYTES // x.itemsize,
    )
    split_inputs = min(down.inputs, max(SHORTEST_SPLIT, ceil_div(down.inputs, MOST_SPLITS))) if few else down.inputs
    split_inputs = round_up(split_inputs, block_inputs)
    cut = Cut(
        down.stacked + 1, down.inputs, rank, up.outputs, rows // len(x), ceil_div(down.inputs, split_inputs),
        split_inputs, 32 if few else 64, block_inputs, SMALLEST_DOT * (1 if rank % 32 else 2),
        256 if few and width > WIDE and x.itemsize == 2 else 128,
    )  # fmt: skip
    tiles = rows // cut.block_rows + min(rows, cut.groups)  # each id adds at most one that is partly filled
    low = x.new_empty(rows, cut.splits, rank, dtype=torch.float32)
    shrink_kernel[(tiles * cut.splits * rank // cut.block_rank,)](
        low, x, down.data, order, starts, cut, num_stages=4 if few else 3, **gpu.chain
    )
    expand_kernel[(tiles * ceil_div(width, cut.block_outputs),)](
        result, output, low, up.data, order, starts, cut, ending,
        num_warps=cut.block_rows * cut.block_outputs // 1024, num_stages=1, **gpu.chain,
    )  # fmt: skip
    return result
