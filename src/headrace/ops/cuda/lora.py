"""Low-rank corrections of a product, in two kernels. A program takes a tile of rows that have the same id.

The first product has so few outputs that its inputs are split among programs. The second adds the splits up, in order.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.attention.layout import find_tile
from headrace.ops.cuda.gemm.dispatch import tuning_tokens
from headrace.ops.cuda.gemm.matmul import Epilogue
from headrace.ops.cuda.gpu import SMALLEST_DOT, Gpu, next_power_of_two
from headrace.ops.cuda.norm_activation import activate
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.sizes import ceil_div, round_up
from headrace.ops.types import LoRAWeights

FEW_TOKENS = 1024  # with more, there are programs enough without splitting
MOST_SPLITS = 8
SHORTEST_SPLIT = 512
BLOCK_BYTES = 256  # of a row's inputs
WIDE = 4096  # columns of a result
WIDE_BLOCK = 256


class LoRAConfig(NamedTuple):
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
    block_outputs: int
    shrunk_ranks: int  # a block of them in the first kernel
    expanded_ranks: int  # and in the second, where the last may be ragged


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
    USE_PDL: tl.constexpr,
) -> None:
    """`low` is [rows, splits, rank]. One program for each block of ranks, each split and each tile."""
    BLOCKS: tl.constexpr = CUT.rank // CUT.shrunk_ranks
    ranks = tl.program_id(0) % BLOCKS * CUT.shrunk_ranks + tl.arange(0, CUT.shrunk_ranks)
    split = tl.program_id(0) // BLOCKS % CUT.splits
    group, rows, real = _find_rows(order, starts, tl.program_id(0) // (BLOCKS * CUT.splits), CUT)
    pdl_wait(USE_PDL)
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
def _load_low(low: tl.tensor, rows: tl.tensor, real: tl.tensor, ranks: tl.tensor, CUT: tl.constexpr) -> tl.tensor:
    SPLITS: tl.constexpr = CUT.splits
    source = low + rows[:, None] * (SPLITS * CUT.rank) + ranks[None, :]
    inside = real[:, None] & (ranks[None, :] < CUT.rank)
    total = tl.load(source, inside, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(source + split * CUT.rank, inside, 0.0)
    return total


@triton.jit
def _load_up(up: tl.tensor, rows: tl.tensor, real: tl.tensor, ranks: tl.tensor, CUT: tl.constexpr) -> tl.tensor:
    return tl.load(up + rows[:, None] * CUT.rank + ranks[None, :], real[:, None] & (ranks[None, :] < CUT.rank), 0.0)


@triton.jit
def expand_kernel(
    result: tl.tensor,
    output: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    CUT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each block of the result's columns and each tile. Unless it is gated, that is `output`."""
    WIDTH: tl.constexpr = CUT.outputs // 2 if EPILOGUE.gated else CUT.outputs
    BLOCKS: tl.constexpr = (WIDTH + CUT.block_outputs - 1) // CUT.block_outputs
    FIRST_WORKING: tl.constexpr = 0 if EPILOGUE.gated or EPILOGUE.activation != 0 else 1
    columns = tl.program_id(0) % BLOCKS * CUT.block_outputs + tl.arange(0, CUT.block_outputs)
    ranks = tl.arange(0, CUT.expanded_ranks)
    group, rows, real = _find_rows(order, starts, tl.program_id(0) // BLOCKS, CUT)
    weights = (group - 1) * CUT.outputs + columns
    corrected = (group > 0) & (columns < WIDTH)
    right = _load_up(up, weights, corrected, ranks, CUT)
    if EPILOGUE.gated:
        gated_right = _load_up(up, weights + WIDTH, corrected, ranks, CUT)
    pdl_wait(USE_PDL)
    if group < FIRST_WORKING:
        return
    inside = real[:, None] & (columns[None, :] < WIDTH)
    source = output + rows[:, None] * CUT.outputs + columns[None, :]
    sums = tl.load(source, inside, 0.0).to(tl.float32)
    if EPILOGUE.gated:
        gated = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    for first in range(0, CUT.rank, CUT.expanded_ranks):
        left = _load_low(low, rows, real & (group > 0), first + ranks, CUT).to(right.dtype)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
        right = _load_up(up, weights, corrected, first + CUT.expanded_ranks + ranks, CUT)
        if EPILOGUE.gated:
            gated = tl.dot(left, tl.trans(gated_right), gated, input_precision="ieee")
            gated_right = _load_up(up, weights + WIDTH, corrected, first + CUT.expanded_ranks + ranks, CUT)
    sums = activate(sums, EPILOGUE.activation)
    if EPILOGUE.gated:
        sums *= gated
    tl.store(result + rows[:, None] * WIDTH + columns[None, :], sums, inside)


def _cut(x: Tensor, rows: int, correction: LoRAWeights, gated: bool, few: bool) -> LoRAConfig:
    down, up, _ = correction
    narrow, block_inputs = x.itemsize == 2, BLOCK_BYTES // x.itemsize
    split_inputs = min(down.inputs, max(SHORTEST_SPLIT, ceil_div(down.inputs, MOST_SPLITS))) if few else down.inputs
    split_inputs = round_up(split_inputs, block_inputs)
    return LoRAConfig(
        groups=down.stacked + 1,
        inputs=down.inputs,
        rank=down.outputs,
        outputs=up.outputs,
        repeats=rows // len(x),
        splits=ceil_div(down.inputs, split_inputs),
        split_inputs=split_inputs,
        block_rows=32 if few else 64,
        block_inputs=block_inputs,
        block_outputs=WIDE_BLOCK if few and narrow and gated and up.outputs > 2 * WIDE else WIDE_BLOCK // 2,
        shrunk_ranks=math.gcd(down.outputs, 32),
        expanded_ranks=min(next_power_of_two(down.outputs), 32 if gated else 64) if narrow else SMALLEST_DOT,
    )


def correct(
    gpu: Gpu, batch_invariant: bool, output: Tensor, x: Tensor, correction: LoRAWeights, epilogue: Epilogue
) -> Tensor:
    rows, (down, up, (ids, order, starts)) = len(output), correction
    few = batch_invariant or tuning_tokens(ids) <= FEW_TOKENS
    cut = _cut(x, rows, correction, epilogue.gated, few)
    tiles = rows // cut.block_rows + min(rows, cut.groups)  # each id adds at most one that is partly filled
    low = x.new_empty(rows, cut.splits, cut.rank, dtype=torch.float32)
    result = output.new_empty(rows, cut.outputs // 2) if epilogue.gated else output
    shrink_kernel[(tiles * cut.splits * cut.rank // cut.shrunk_ranks,)](
        low, x, down.data, order, starts, cut, num_stages=4 if few else 3, **gpu.pdl
    )
    # Left alone, the compiler takes so many registers for a wide block that a processor holds only one program.
    crowded = gpu.hopper and cut.block_outputs == WIDE_BLOCK and cut.rank == cut.expanded_ranks
    registers = {"maxnreg": 128} if crowded else {}
    expand_kernel[(tiles * ceil_div(result.shape[1], cut.block_outputs),)](
        result, output, low, up.data, order, starts, cut, epilogue,
        num_warps=cut.block_rows * cut.block_outputs // 1024, num_stages=1, **registers, **gpu.pdl,
    )  # fmt: skip
    return result
