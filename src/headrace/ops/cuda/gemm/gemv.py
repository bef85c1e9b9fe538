"""GEMV: one token, x[K], times BLOCK_N rows of a weight matrix [N, K], which gives [1, BLOCK_N].

It waits for the token once its first weights are on their way, and norms it if there is a `norm_weight`. Quantised
tiles are [runs, rows, a run's codes]: in that order, each thread gets one run of every row, and shares nothing until
the end.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.gemm.dequant import INT4, PLAIN, dequantize, load_columns, load_tables, quant_layout_of
from headrace.ops.cuda.gpu import next_power_of_two
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.types import Matrix

FIXED_RUN = tl.constexpr(32)  # inputs
FIXED_PEAK = tl.constexpr(32000.0)  # what a run's largest input becomes


class GemvConfig(NamedTuple):
    block_n: int
    block_k: int
    warps: int
    fixed_point: int = 0  # 1 for `_gemv_fixed_point`; a tuning table holds integers


def choose_gemv_config(x: Tensor, matrix: Matrix) -> GemvConfig:
    """From sweeps on an H100."""
    k, quant, long = matrix.inputs, quant_layout_of(matrix), matrix.inputs > 8192
    if quant.code == INT4.value and x.itemsize == 2 and k % FIXED_RUN.value == quant.run % FIXED_RUN.value == 0:
        warps = 2 if long else min(4, next_power_of_two(max(1, k // 1024)))
        block_n = 4 if long else 32 if 2048 < k <= 4096 < matrix.outputs else 16
        return GemvConfig(block_n, 1024 * warps, warps, fixed_point=1)
    if k <= 1024 and k % 512:
        return GemvConfig(8, min(256, next_power_of_two(max(8, k))), 1)
    if matrix.scheme:
        warps = 2 if k <= 1024 else 4 if matrix.outputs > 16384 else 8
        return GemvConfig(4 if long else 8, 256 * warps, warps)
    if k <= 1024:
        return GemvConfig(8, 512, 4)
    return GemvConfig(2, 4096, 8) if long else GemvConfig(4, 2048, 8)


@triton.jit
def gemv_tile(
    x: tl.tensor,
    matrix: tl.tuple,
    rows: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    QUANT: tl.constexpr,
    K: tl.constexpr,
    CONFIG: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    if QUANT.code == PLAIN:
        total, squares = _gemv_plain(x, matrix[0], rows, norm_weight, K, CONFIG.block_k, USE_PDL)
    elif CONFIG.fixed_point:
        total, squares = _gemv_fixed_point(
            x, matrix, rows[None, :, None], norm_weight, QUANT, K, CONFIG.block_k, USE_PDL
        )
    else:
        total, squares = _gemv_dequantized(
            x, matrix, rows[None, :, None], norm_weight, QUANT, K, CONFIG.block_k, USE_PDL
        )
    total = total.reshape(1, CONFIG.block_n)
    if norm_weight is not None:
        total *= tl.rsqrt(tl.sum(squares) / K + eps)
    return total


@triton.jit
def _read_token(
    x: tl.tensor, norm_weight: tl.tensor, columns: tl.tensor, squares: tl.tensor, K: tl.constexpr, WAITS: tl.constexpr
) -> tl.tuple:
    if norm_weight is not None:
        gain = tl.load(norm_weight + columns, columns < K, 0.0)
    pdl_wait(WAITS)
    inputs = tl.load(x + columns, columns < K, 0.0).to(tl.float32)
    if norm_weight is not None:
        squares += inputs * inputs
        inputs *= gain.to(tl.float32)
    return inputs, squares


@triton.jit
def _gemv_plain(
    x: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    norm_weight: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tuple:
    sums = tl.zeros([rows.shape[0], BLOCK_K], tl.float32)
    squares = tl.zeros([1, BLOCK_K], tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        tile = load_columns(matrix + rows[:, None] * K, columns, K, True, "evict_first")
        inputs, squares = _read_token(x, norm_weight, columns, squares, K, USE_PDL and start == 0)
        sums += tile.to(tl.float32) * inputs
    return tl.sum(sums, 1), squares


@triton.jit
def _gemv_dequantized(
    x: tl.tensor,
    matrix: tl.tuple,
    rows: tl.tensor,
    norm_weight: tl.tensor,
    QUANT: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tuple:
    """Scales and zero points apply to the sums of runs."""
    RUN: tl.constexpr = min(QUANT.run, 8)
    runs = tl.arange(0, BLOCK_K // RUN)[:, None, None]
    sums = tl.zeros([BLOCK_K // RUN, rows.shape[1], 1], tl.float32)
    squares = tl.zeros([BLOCK_K // RUN, 1, RUN], tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        offsets = (runs + start // RUN) * (RUN * QUANT.bits // 8) + tl.arange(0, RUN * QUANT.bits // 8)[None, None, :]
        codes = load_columns(
            matrix[0] + rows * QUANT.row_bytes, offsets, QUANT.row_bytes, K - start < BLOCK_K, "evict_first"
        )
        if start == 0 or QUANT.groups > 1:
            scales, zeros = load_tables(matrix, rows, runs * RUN + start, QUANT)
        columns = runs * RUN + start + tl.arange(0, RUN)[None, None, :]
        inputs, squares = _read_token(x, norm_weight, columns, squares, K, USE_PDL and start == 0)
        values, offset = dequantize(codes, QUANT)
        run = tl.sum(values * inputs, 2, keep_dims=True)
        if QUANT.shifted:
            run -= (zeros + offset) * tl.sum(inputs, 2, keep_dims=True)
        sums += run * scales
    return tl.sum(sums, 0), squares


@triton.jit
def _pick(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Along the last axis. It compiles to nothing."""
    return tl.sum(tl.where(tl.arange(0, words.shape[2])[None, None, :] == INDEX, words, 0), 2, keep_dims=True)


@triton.jit
def _dot_pair(first: tl.tensor, second: tl.tensor, octets: tl.tensor, sums: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Adds the signed lower halves of two words times the two bytes in one half of `octets`."""
    if tl.target_info.is_cuda():
        ASSEMBLY: tl.constexpr = "dp2a.hi.s32.u32 $0, $1, $2, $3;" if HALF else "dp2a.lo.s32.u32 $0, $1, $2, $3;"
        pair = first & 0xFFFF | second << 16
        sums = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", [pair, octets, sums], tl.int32, True, 1)
    else:
        sums += (first << 16 >> 16) * (octets >> 16 * HALF & 255) + (second << 16 >> 16) * (
            octets >> 16 * HALF + 8 & 255
        )
    return sums


@triton.jit
def _gemv_fixed_point(
    x: tl.tensor,
    matrix: tl.tuple,
    rows: tl.tensor,
    norm_weight: tl.tensor,
    QUANT: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tuple:
    """Dequantising 4-bit integers would take longer than reading them. So each run of inputs becomes 16-bit integers.

    That rounds an input by 2^-16 of its run's largest, far less than storing it in 16 bits has rounded that one.
    """
    RUNS: tl.constexpr = BLOCK_K // FIXED_RUN
    runs = tl.arange(0, RUNS)[:, None, None]
    source = matrix[0].to(tl.pointer_type(tl.int32)) + rows * (K // 8)
    sums = tl.zeros([RUNS, rows.shape[1], 1], tl.float32)
    squares = tl.zeros([RUNS, 1, 8], tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        firsts = runs * 4 + start // 8  # in words, of 8 codes each
        offsets = firsts + tl.arange(0, 4)[None, None, :]
        words = load_columns(source, offsets, K // 8, K - start < BLOCK_K, "evict_first")
        scales, zeros = load_tables(matrix, rows, firsts * 8, QUANT)
        parts: tl.tuple = ()
        peak = tl.full([RUNS, 1, 8], 1e-30, tl.float32)
        for word in tl.static_range(4):
            columns = (firsts + word) * 8 + tl.arange(0, 8)[None, None, :]
            inputs, squares = _read_token(x, norm_weight, columns, squares, K, USE_PDL and start + word == 0)
            parts = parts + (inputs,)  # noqa: RUF005
            peak = tl.maximum(peak, tl.abs(inputs))
        step = tl.max(peak, 2, keep_dims=True) * (1 / FIXED_PEAK)
        steps = tl.fdiv(1.0, step)
        total = tl.sum(parts[0] + parts[1] + parts[2] + parts[3], 2, keep_dims=True)
        even = tl.zeros(sums.shape, tl.int32)
        odd = tl.zeros(sums.shape, tl.int32)  # these codes stay in their bytes' upper halves
        for word in tl.static_range(4):
            fixed = tl.fma(parts[word], steps, 1.5 * 2**23).to(tl.int32, bitcast=True)  # rounded into the lowest bits
            codes = _pick(words, word)
            for half in tl.static_range(2):
                even = _dot_pair(_pick(fixed, 4 * half), _pick(fixed, 4 * half + 2), codes & 0x0F0F0F0F, even, half)
                odd = _dot_pair(_pick(fixed, 4 * half + 1), _pick(fixed, 4 * half + 3), codes & ~0x0F0F0F0F, odd, half)
        sums += ((even + (odd >> 4)).to(tl.float32) * step - zeros * total) * scales
    return tl.sum(sums, 0), squares
