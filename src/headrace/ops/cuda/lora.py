"""LoRA's shrink and expand kernels. A program takes a tile of rows that have the same LoRA id.

The shrink GEMM has so small an N that K is split among programs. The expand kernel adds the splits up, in order.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.attention.layout import find_tile
from headrace.ops.cuda.gemm.call import tuning_tokens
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
    """The compile-time constants of both kernels."""

    groups: int  # of rows: those without LoRA, and those of each id
    k: int
    rank: int
    n: int
    repeats: int  # the rows that share one of the inputs
    splits: int
    k_per_split: int
    block_m: int
    block_k: int
    block_n: int
    shrunk_ranks: int  # a block of them in the shrink kernel
    expanded_ranks: int  # and in the expand kernel, where the last may be ragged


@triton.jit
def _find_rows(order: tl.tensor, starts: tl.tensor, tile: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """The tile's id, or -1 if it is past the last tile, its rows, and which of those are real."""
    group, offset, tiles = find_tile(starts, CFG.groups, tile, 1, 0, CFG.block_m)
    exists = tile < tiles
    offsets = tl.load(starts + group, exists, 0) + offset + tl.arange(0, CFG.block_m)
    real = exists & (offsets < tl.load(starts + group + 1, exists, 0))
    return tl.where(exists, group, -1).to(tl.int64), tl.load(order + offsets, real, 0).to(tl.int64), real


@triton.jit
def lora_shrink_kernel(
    shrunk: tl.tensor,
    x: tl.tensor,
    down: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    CFG: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`shrunk` is [rows, splits, rank]. One program for each block of ranks, each split and each tile."""
    BLOCKS: tl.constexpr = CFG.rank // CFG.shrunk_ranks
    ranks = tl.program_id(0) % BLOCKS * CFG.shrunk_ranks + tl.arange(0, CFG.shrunk_ranks)
    split = tl.program_id(0) // BLOCKS % CFG.splits
    group, rows, real = _find_rows(order, starts, tl.program_id(0) // (BLOCKS * CFG.splits), CFG)
    pdl_wait(USE_PDL)
    if group <= 0:
        return
    lefts = x + (rows // CFG.repeats)[:, None] * CFG.k
    rights = down + ((group - 1) * CFG.rank + ranks)[:, None] * CFG.k
    sums = tl.zeros([rows.shape[0], ranks.shape[0]], tl.float32)
    for start in range(0, CFG.k_per_split, CFG.block_k):
        columns = (split * CFG.k_per_split + start + tl.arange(0, CFG.block_k))[None, :]
        left = tl.load(lefts + columns, real[:, None] & (columns < CFG.k), 0.0)
        right = tl.load(rights + columns, columns < CFG.k, 0.0)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    tl.store(shrunk + (rows[:, None] * CFG.splits + split) * CFG.rank + ranks[None, :], sums, real[:, None])


@triton.jit
def _load_shrunk(shrunk: tl.tensor, rows: tl.tensor, real: tl.tensor, ranks: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    SPLITS: tl.constexpr = CFG.splits
    source = shrunk + rows[:, None] * (SPLITS * CFG.rank) + ranks[None, :]
    inside = real[:, None] & (ranks[None, :] < CFG.rank)
    total = tl.load(source, inside, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(source + split * CFG.rank, inside, 0.0)
    return total


@triton.jit
def _load_up(up: tl.tensor, rows: tl.tensor, real: tl.tensor, ranks: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    return tl.load(up + rows[:, None] * CFG.rank + ranks[None, :], real[:, None] & (ranks[None, :] < CFG.rank), 0.0)


@triton.jit
def lora_expand_kernel(
    result: tl.tensor,
    output: tl.tensor,
    shrunk: tl.tensor,
    up: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    CFG: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each block of the result's columns and each tile. Unless it is gated, that is `output`."""
    WIDTH: tl.constexpr = CFG.n // 2 if EPILOGUE.gated else CFG.n
    BLOCKS: tl.constexpr = (WIDTH + CFG.block_n - 1) // CFG.block_n
    FIRST_WORKING: tl.constexpr = 0 if EPILOGUE.gated or EPILOGUE.activation != 0 else 1
    columns = tl.program_id(0) % BLOCKS * CFG.block_n + tl.arange(0, CFG.block_n)
    ranks = tl.arange(0, CFG.expanded_ranks)
    group, rows, real = _find_rows(order, starts, tl.program_id(0) // BLOCKS, CFG)
    weights = (group - 1) * CFG.n + columns
    has_lora = (group > 0) & (columns < WIDTH)
    right = _load_up(up, weights, has_lora, ranks, CFG)
    if EPILOGUE.gated:
        gated_right = _load_up(up, weights + WIDTH, has_lora, ranks, CFG)
    pdl_wait(USE_PDL)
    if group < FIRST_WORKING:
        return
    inside = real[:, None] & (columns[None, :] < WIDTH)
    source = output + rows[:, None] * CFG.n + columns[None, :]
    sums = tl.load(source, inside, 0.0).to(tl.float32)
    if EPILOGUE.gated:
        gated = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    for first in range(0, CFG.rank, CFG.expanded_ranks):
        left = _load_shrunk(shrunk, rows, real & (group > 0), first + ranks, CFG).to(right.dtype)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
        right = _load_up(up, weights, has_lora, first + CFG.expanded_ranks + ranks, CFG)
        if EPILOGUE.gated:
            gated = tl.dot(left, tl.trans(gated_right), gated, input_precision="ieee")
            gated_right = _load_up(up, weights + WIDTH, has_lora, first + CFG.expanded_ranks + ranks, CFG)
    sums = activate(sums, EPILOGUE.activation)
    if EPILOGUE.gated:
        sums *= gated
    tl.store(result + rows[:, None] * WIDTH + columns[None, :], sums, inside)


def _choose_config(x: Tensor, rows: int, lora: LoRAWeights, gated: bool, few: bool) -> LoRAConfig:
    down, up, _ = lora
    is_16_bit, block_k = x.itemsize == 2, BLOCK_BYTES // x.itemsize
    k_per_split = min(down.inputs, max(SHORTEST_SPLIT, ceil_div(down.inputs, MOST_SPLITS))) if few else down.inputs
    k_per_split = round_up(k_per_split, block_k)
    return LoRAConfig(
        groups=down.stacked + 1,
        k=down.inputs,
        rank=down.outputs,
        n=up.outputs,
        repeats=rows // len(x),
        splits=ceil_div(down.inputs, k_per_split),
        k_per_split=k_per_split,
        block_m=32 if few else 64,
        block_k=block_k,
        block_n=WIDE_BLOCK if few and is_16_bit and gated and up.outputs > 2 * WIDE else WIDE_BLOCK // 2,
        shrunk_ranks=math.gcd(down.outputs, 32),
        expanded_ranks=min(next_power_of_two(down.outputs), 32 if gated else 64) if is_16_bit else SMALLEST_DOT,
    )


def add_lora(
    gpu: Gpu, batch_invariant: bool, output: Tensor, x: Tensor, lora: LoRAWeights, epilogue: Epilogue
) -> Tensor:
    rows, (down, up, (ids, order, starts)) = len(output), lora
    few = batch_invariant or tuning_tokens(ids) <= FEW_TOKENS
    config = _choose_config(x, rows, lora, epilogue.gated, few)
    tiles = rows // config.block_m + min(rows, config.groups)  # each id adds at most one that is partly filled
    shrunk = x.new_empty(rows, config.splits, config.rank, dtype=torch.float32)
    result = output.new_empty(rows, config.n // 2) if epilogue.gated else output
    lora_shrink_kernel[(tiles * config.splits * config.rank // config.shrunk_ranks,)](
        shrunk, x, down.data, order, starts, config, num_stages=4 if few else 3, **gpu.pdl
    )
    # Left alone, the compiler takes so many registers for a wide block that an SM holds only one program.
    crowded = gpu.hopper and config.block_n == WIDE_BLOCK and config.rank == config.expanded_ranks
    registers = {"maxnreg": 128} if crowded else {}
    lora_expand_kernel[(tiles * ceil_div(result.shape[1], config.block_n),)](
        result, output, shrunk, up.data, order, starts, config, epilogue,
        num_warps=config.block_m * config.block_n // 1024, num_stages=1, **registers, **gpu.pdl,
    )  # fmt: skip
    return result
