"""Reads tiles of a matrix, plain or encoded. The layout is that of `reference.matrices`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headrace.ops.cuda.float8 import from_float8
from headrace.ops.encoding import Code
from headrace.ops.interface import Matrix

PLAIN = tl.constexpr(-1)
INT8, FP8, INT4 = (tl.constexpr(int(code)) for code in (Code.INT8, Code.FP8, Code.INT4))


class Form(NamedTuple):
    """A matrix's constants."""

    code: int
    group: int
    zeros: bool


def arguments_of(matrix: Matrix) -> tuple[Any, ...]:
    """A kernel's `matrix` and `FORM`."""
    if matrix.encoding is None:
        return (matrix.data,), Form(PLAIN.value, 0, False)
    code, group, zeros = matrix.encoding
    return (matrix.data, matrix.scales, matrix.zeros)[: 2 + zeros], Form(int(code), group, zeros)


@triton.jit
def weight_rows(columns: tl.tensor, outputs: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Which row of the matrix each column of the product takes. A gate stands beside the value that it gates."""
    columns = tl.minimum(columns, outputs - 1).to(tl.int64)
    return columns // 2 + columns % 2 * (outputs // 2) if GATED else columns


@triton.jit
def _load(
    source: tl.tensor, columns: tl.tensor, end: tl.tensor, RAGGED: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tensor:
    if RAGGED:
        tile = tl.load(source + columns, columns < end, 0, eviction_policy=EVICTION)
    else:
        tile = tl.load(source + columns, eviction_policy=EVICTION)
    return tile


@triton.jit
def _decode(codes: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    if CODE == INT8:
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif CODE == INT4:
        values = codes.to(tl.float32)
    elif CODE == FP8:
        values = from_float8(codes).to(tl.float32)
    else:  # e2m1's bits, moved into a float16, give the value over 2^14
        bits = codes.to(tl.uint16)
        values = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 2.0**14
    return values


@triton.jit
def load_weights(
    matrix: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK], of the inputs from `start` on. Encoded weights come in float32, and are finite past the end."""
    rows = rows[:, None]
    columns = start + tl.arange(0, BLOCK)[None, :]
    if FORM.code == PLAIN:
        tile = _load(matrix[0] + rows * inputs, columns, inputs, RAGGED, EVICTION)
    else:
        if FORM.code < INT4:
            codes = _load(matrix[0] + rows * inputs, columns, inputs, RAGGED, EVICTION)
        else:
            width = (inputs + 1) // 2
            pairs = _load(
                matrix[0] + rows * width, start // 2 + tl.arange(0, BLOCK // 2)[None, :], width, RAGGED, EVICTION
            )
            codes = tl.interleave(pairs & 15, pairs >> 4)
        groups = (inputs + FORM.group - 1) // FORM.group
        places = rows * groups + tl.minimum(columns // FORM.group, groups - 1)
        tile = _decode(codes, FORM.code)
        if FORM.zeros:
            tile -= tl.load(matrix[2] + places).to(tl.float32)
        elif FORM.code == INT4:
            tile -= 8.0
        tile *= tl.load(matrix[1] + places).to(tl.float32)
    return tile
