"""Loads and dequantises tiles of a weight matrix. The layout is that of `reference.matrices`."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from headrace.ops.cuda.fp8 import from_float8
from headrace.ops.quant import QuantDtype
from headrace.ops.types import Matrix

PLAIN = tl.constexpr(-1)
INT8, FP8, INT4 = (tl.constexpr(int(code)) for code in (QuantDtype.INT8, QuantDtype.FP8, QuantDtype.INT4))
LONGEST_RUN = 1 << 20


class QuantLayout(NamedTuple):
    """A matrix's quantisation, as compile-time constants."""

    code: int = PLAIN.value
    bits: int = 0
    row_bytes: int = 0
    groups: int = 0  # of a row
    group: int = 0
    run: int = 0  # the largest power of two of inputs whose aligned runs never leave a group
    zeros: bool = False  # zero points are stored
    shifted: bool = False  # they are, or the codes are integers, which are read with an offset


def quant_layout_of(matrix: Matrix) -> QuantLayout:
    if matrix.scheme is None:
        return QuantLayout()
    code, group, zeros = matrix.scheme.code, matrix.scheme.group, matrix.scheme.zeros
    run = LONGEST_RUN if group >= matrix.inputs else math.gcd(group, LONGEST_RUN)
    sizes = matrix.data.shape[1], matrix.scheme.groups(matrix.inputs)
    return QuantLayout(
        int(code), code.bits, *sizes, group, run, zeros, zeros or code in (QuantDtype.INT8, QuantDtype.INT4)
    )


def arguments_of(matrix: Matrix) -> tuple[Any, ...]:
    """A kernel's `matrix` and `QUANT`."""
    return tuple(matrix.tensors), quant_layout_of(matrix)


@triton.jit
def weight_rows(columns: tl.tensor, N: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Which row of the matrix each column of the output takes. A gate stands beside the value that it gates."""
    columns = tl.minimum(columns, N - 1).to(tl.int64)
    return columns // 2 + columns % 2 * (N // 2) if GATED else columns


@triton.jit
def load_columns(
    source: tl.tensor, columns: tl.tensor, end: tl.tensor, RAGGED: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tensor:
    if RAGGED:
        tile = tl.load(source + columns, columns < end, 0, eviction_policy=EVICTION)
    else:
        tile = tl.load(source + columns, eviction_policy=EVICTION)
    return tile


@triton.jit
def load_tables(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, QUANT: tl.constexpr) -> tl.tuple:
    """The scales and zero points of those rows and columns, in float32. Past the end they are the last group's."""
    offsets = rows if QUANT.groups == 1 else rows * QUANT.groups + tl.minimum(columns // QUANT.group, QUANT.groups - 1)
    scales = tl.load(matrix[1] + offsets).to(tl.float32)
    if QUANT.zeros:
        zeros = tl.load(matrix[2] + offsets).to(tl.float32)
    else:
        zeros = tl.full(scales.shape, 8.0 if QUANT.code == INT4 else 0.0, tl.float32)
    return scales, zeros


@triton.jit
def load_block_tables(
    matrix: tl.tuple, rows: tl.tensor, block: tl.tensor, QUANT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Each is [rows, runs], for `load_dequantized`."""
    RUN: tl.constexpr = min(QUANT.run, BLOCK)
    return load_tables(matrix, rows[:, None], block * BLOCK + tl.arange(0, BLOCK // RUN)[None, :] * RUN, QUANT)


@triton.jit
def dequantize(codes: tl.tensor, QUANT: tl.constexpr) -> tl.tuple:
    """The values plus an offset, and that offset. An integer moves into a mantissa, since converting it is slow."""
    bits = codes.to(tl.int32)
    if QUANT.code == INT8:
        values, offset = (bits << 15 ^ 0x43C00000).to(tl.float32, bitcast=True), 384.0
    elif QUANT.code == INT4:
        bits = tl.interleave(bits << 19, bits << 15) & 0x00780000 | 0x41800000
        values, offset = bits.to(tl.float32, bitcast=True), 16.0
    elif QUANT.code == FP8:
        values, offset = from_float8(codes).to(tl.float32), 0.0
    else:  # e2m1's sign and three bits, moved into a float32, give the value over 2^126
        bits = tl.interleave(bits << 28, bits << 24) >> 6 & ~0x7E3FFFFF
        values, offset = bits.to(tl.float32, bitcast=True) * 2.0**126, 0.0
    return values, offset


@triton.jit
def load_dequantized(
    matrix: tl.tuple,
    tables: tl.tuple,
    rows: tl.tensor,
    block: tl.tensor,
    QUANT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK] in float32: that block of a quantised matrix's inputs. It is finite past the end."""
    BYTES: tl.constexpr = BLOCK * QUANT.bits // 8
    offsets = block * BYTES + tl.arange(0, BYTES)[None, :]
    codes = load_columns(
        matrix[0] + rows[:, None] * QUANT.row_bytes, offsets, QUANT.row_bytes, QUANT.row_bytes % BYTES != 0, ""
    )
    values, offset = dequantize(codes, QUANT)
    scales, zeros = tables
    values = values.reshape(scales.shape[0], scales.shape[1], BLOCK // scales.shape[1])
    if QUANT.shifted:  # an explicit FMA, or the compiler would fuse one multiply in this tile and the other in that
        values = tl.fma(values, scales[:, :, None], -((zeros + offset) * scales)[:, :, None])
    else:
        values *= scales[:, :, None]
    return values.reshape(rows.shape[0], BLOCK)


@triton.jit
def dequantize_kernel(
    output: tl.tensor,
    matrix: tl.tuple,
    QUANT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Dequantises `matrix` into `output`, [N, K]."""
    rows = weight_rows(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), N, False)
    block = tl.program_id(1)
    tables = load_block_tables(matrix, rows, block, QUANT, BLOCK_K)
    values = load_dequantized(matrix, tables, rows, block, QUANT, BLOCK_K)
    columns = block * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(output + rows[:, None] * K + columns, values, columns < K)
