"""Matrix products, with the passes around them fused in. Each output is one sum in the order of its inputs."""

from typing import NamedTuple

import triton
import triton.language as tl

from headrace.ops.cuda.chain import await_inputs
from headrace.ops.cuda.elementwise import activate
from headrace.ops.cuda.token import multiply_token
from headrace.ops.cuda.weights import PLAIN, load_block_tables, load_columns, load_decoded, weight_rows


class Ending(NamedTuple):
    """What follows a product."""

    activation: int = 0
    gated: bool = False
    adds: bool = False


@triton.jit
def locate_tile(tile: tl.tensor, token_tiles: tl.tensor, output_tiles: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """Numbers tiles so that BAND tiles of tokens meet a tile of weights one after the other, while it is in L2."""
    band_start = tile // (BAND * output_tiles) * BAND
    band_height = tl.minimum(token_tiles - band_start, BAND)
    place = tile % (BAND * output_tiles)
    return band_start + place % band_height, place // band_height


@triton.jit
def _finish(
    output: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    ENDING: tl.constexpr,
) -> None:
    """`sums` is a tile of the product: the given rows, and columns from `first` on."""
    if bias is not None:
        sums += tl.load(bias + weight_rows(first + tl.arange(0, sums.shape[1]), outputs, ENDING.gated)).to(tl.float32)
    if ENDING.gated:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        sums = activate(gate, ENDING.activation) * up
        first //= 2
        outputs //= 2
    else:
        sums = activate(sums, ENDING.activation)
    columns = first + tl.arange(0, sums.shape[1])[None, :]
    inside = (rows[:, None] < tokens) & (columns < outputs)
    target = output + rows[:, None].to(tl.int64) * outputs + columns
    if ENDING.adds:
        sums += tl.load(target, inside).to(tl.float32)
    tl.store(target, sums, inside)


@triton.jit
def multiply_tile(
    tokens: tl.tensor,
    real: tl.tensor,
    matrix: tl.tuple,
    rows: tl.tensor,
    inputs: tl.tensor,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows]. `tokens` point at their inputs, and are masked: many loads of one clamped row queue up in L2.

    Tensor cores take only their left operand from registers, and want 64 rows of it. So the weights go there if they
    are decoded, or if the tokens are few.
    """
    TURNED: tl.constexpr = FORM.code != PLAIN or tokens.shape[0] < 64
    # Three products on tensor cores keep about 22 bits of a float32 weight, and all of a 16-bit activation.
    MIXED: tl.constexpr = matrix[0].dtype.element_ty == tl.float32 and tokens.dtype.element_ty != tl.float32
    PRECISION: tl.constexpr = "tf32x3" if MIXED and tl.target_info.is_cuda() else "ieee"
    columns = tl.arange(0, BLOCK)[None, :]
    lefts = tokens[:, None] + columns
    sums = tl.zeros([rows.shape[0], tokens.shape[0]] if TURNED else [tokens.shape[0], rows.shape[0]], tl.float32)
    if FORM.code != PLAIN:  # the compiler fetches no load this narrow ahead of time
        next_tables = load_block_tables(matrix, rows, 0, FORM, BLOCK)
    for block in range(tl.cdiv(inputs, BLOCK)):
        start = block * BLOCK
        left = tl.load(lefts + start, real[:, None] & (start + columns < inputs) if RAGGED else real[:, None], 0.0)
        if FORM.code == PLAIN:
            right = load_columns(matrix[0] + rows[:, None] * inputs, start + columns, inputs, RAGGED, "")
        else:
            tables = next_tables
            if FORM.groups > 1:
                next_tables = load_block_tables(matrix, rows, block + 1, FORM, BLOCK)
            right = load_decoded(matrix, tables, rows, block, FORM, BLOCK).to(left.dtype)
        left = left.to(right.dtype)
        if TURNED:
            left, right = right, left
        sums = tl.dot(left, tl.trans(right), sums, input_precision=PRECISION)
    return tl.trans(sums) if TURNED else sums


@triton.jit
def gemv_kernel(
    output: tl.tensor,
    x: tl.tensor,
    matrix: tl.tuple,
    FORM: tl.constexpr,
    bias: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ENDING: tl.constexpr,
    STRIP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """For one token, all the time goes to reading the weights. So each program can afford to norm the token itself."""
    first = tl.program_id(0) * STRIP.rows
    rows = weight_rows(first + tl.arange(0, STRIP.rows), OUTPUTS, ENDING.gated)
    total = multiply_token(x, matrix, rows, gains, eps, FORM, INPUTS, STRIP, CHAINED)
    _finish(output, total, bias, tl.arange(0, 1), 1, first, OUTPUTS, ENDING)


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    output: tl.tensor,
    x: tl.tensor,
    matrix: tl.tuple,
    FORM: tl.constexpr,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    RAGGED: tl.constexpr,
    ENDING: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each tile of the product."""
    token_tile, output_tile = locate_tile(
        tl.program_id(0), tl.cdiv(tokens, BLOCK_TOKENS), tl.cdiv(outputs, BLOCK_OUTPUTS), 8
    )
    first = output_tile * BLOCK_OUTPUTS
    rows = token_tile * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    weights = weight_rows(first + tl.arange(0, BLOCK_OUTPUTS), outputs, ENDING.gated)
    await_inputs(CHAINED)
    sums = multiply_tile(
        x + rows.to(tl.int64) * inputs, rows < tokens, matrix, weights, inputs, FORM, BLOCK_INPUTS, RAGGED
    )
    _finish(output, sums, bias, rows, tokens, first, outputs, ENDING)


@triton.jit(do_not_specialize=["tokens"])
def by_head_kernel(
    output: tl.tensor,
    x: tl.tensor,
    stack: tl.tuple,
    FORM: tl.constexpr,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each square tile of each head's product."""
    rows = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(2)
    weights = head * OUTPUTS + weight_rows(columns, OUTPUTS, False)
    await_inputs(CHAINED)
    sums = multiply_tile(
        x + rows * TOKEN_STRIDE + head * HEAD_STRIDE, rows < tokens, stack, weights, INPUTS, FORM, BLOCK, True
    )
    target = output + (rows[:, None] * tl.num_programs(2) + head) * OUTPUTS + columns[None, :]
    tl.store(target, sums, (rows[:, None] < tokens) & (columns[None, :] < OUTPUTS))


@triton.jit(do_not_specialize=["tokens"])
def gated_kernel(
    output: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    halves: tl.tensor_descriptor,
    bias: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A large gated product. `halves` is the matrix as [2, width, inputs].

    There is one program for each processor, and TMA fetches its next tile while it finishes the last.
    """
    BLOCK_TOKENS: tl.constexpr = output.block_shape[0]
    BLOCK_WIDTH: tl.constexpr = output.block_shape[1]
    BLOCK_INPUTS: tl.constexpr = x.block_shape[1]
    token_tiles = tl.cdiv(tokens, BLOCK_TOKENS)
    output_tiles = tl.cdiv(width, BLOCK_WIDTH)
    await_inputs(CHAINED)
    for tile in tl.range(tl.program_id(0), token_tiles * output_tiles, tl.num_programs(0), flatten=True):
        token_tile, output_tile = locate_tile(tile, token_tiles, output_tiles, 16)
        row = token_tile * BLOCK_TOKENS
        first = output_tile * BLOCK_WIDTH
        sums = tl.zeros([BLOCK_TOKENS, 2 * BLOCK_WIDTH], tl.float32)
        for start in range(0, inputs, BLOCK_INPUTS):
            weights = halves.load([0, first, start]).reshape(2 * BLOCK_WIDTH, BLOCK_INPUTS)
            sums = tl.dot(x.load([row, start]), tl.trans(weights), sums)
        gate, up = sums.reshape(BLOCK_TOKENS, 2, BLOCK_WIDTH).permute(0, 2, 1).split()
        if bias is not None:
            columns = first + tl.arange(0, BLOCK_WIDTH)
            gate += tl.load(bias + columns, columns < width).to(tl.float32)
            up += tl.load(bias + width + columns, columns < width).to(tl.float32)
        output.store([row, first], (activate(gate, ACTIVATION) * up).to(output.dtype))
