"""Matrix products, with the passes around them fused in. Each output is one sum in the order of its inputs."""

from typing import NamedTuple

import triton
import triton.language as tl

from headrace.ops.cuda.gemm.dequant import PLAIN, load_block_tables, load_columns, load_dequantized, weight_rows
from headrace.ops.cuda.gemm.gemv import multiply_token
from headrace.ops.cuda.norm_activation import activate
from headrace.ops.cuda.pdl import pdl_wait


class Epilogue(NamedTuple):
    """What follows a product."""

    activation: int = 0
    gated: bool = False
    adds: bool = False


@triton.jit
def locate_tile(tile: tl.tensor, token_tiles: tl.tensor, output_tiles: tl.tensor, GROUP_M: tl.constexpr) -> tl.tuple:
    """Numbers tiles so that BAND tiles of tokens meet a tile of weights one after the other, while it is in L2."""
    band_start = tile // (GROUP_M * output_tiles) * GROUP_M
    band_height = tl.minimum(token_tiles - band_start, GROUP_M)
    place = tile % (GROUP_M * output_tiles)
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
    EPILOGUE: tl.constexpr,
) -> None:
    """`sums` is a tile of the product: the given rows, and columns from `first` on."""
    if bias is not None:
        sums += tl.load(bias + weight_rows(first + tl.arange(0, sums.shape[1]), outputs, EPILOGUE.gated)).to(tl.float32)
    if EPILOGUE.gated:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        sums = activate(gate, EPILOGUE.activation) * up
        first //= 2
        outputs //= 2
    else:
        sums = activate(sums, EPILOGUE.activation)
    columns = first + tl.arange(0, sums.shape[1])[None, :]
    inside = (rows[:, None] < tokens) & (columns < outputs)
    target = output + rows[:, None].to(tl.int64) * outputs + columns
    if EPILOGUE.adds:
        sums += tl.load(target, inside).to(tl.float32)
    tl.store(target, sums, inside)


@triton.jit
def multiply_tile(
    tokens: tl.tensor,
    real: tl.tensor,
    matrix: tl.tuple,
    rows: tl.tensor,
    inputs: tl.tensor,
    QUANT: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows]. `tokens` point at their inputs, and are masked: many loads of one clamped row queue up in L2.

    Tensor cores take only their left operand from registers, and want 64 rows of it. So the weights go there if they
    are decoded, or if the tokens are few.
    """
    TURNED: tl.constexpr = QUANT.code != PLAIN or tokens.shape[0] < 64
    # Three products on tensor cores keep about 22 bits of a float32 weight, and all of a 16-bit activation.
    MIXED: tl.constexpr = matrix[0].dtype.element_ty == tl.float32 and tokens.dtype.element_ty != tl.float32
    PRECISION: tl.constexpr = "tf32x3" if MIXED and tl.target_info.is_cuda() else "ieee"
    columns = tl.arange(0, BLOCK)[None, :]
    lefts = tokens[:, None] + columns
    sums = tl.zeros([rows.shape[0], tokens.shape[0]] if TURNED else [tokens.shape[0], rows.shape[0]], tl.float32)
    if QUANT.code != PLAIN:  # the compiler fetches no load this narrow ahead of time
        next_tables = load_block_tables(matrix, rows, 0, QUANT, BLOCK)
    for block in range(tl.cdiv(inputs, BLOCK)):
        start = block * BLOCK
        left = tl.load(lefts + start, real[:, None] & (start + columns < inputs) if RAGGED else real[:, None], 0.0)
        if QUANT.code == PLAIN:
            right = load_columns(matrix[0] + rows[:, None] * inputs, start + columns, inputs, RAGGED, "")
        else:
            tables = next_tables
            if QUANT.groups > 1:
                next_tables = load_block_tables(matrix, rows, block + 1, QUANT, BLOCK)
            right = load_dequantized(matrix, tables, rows, block, QUANT, BLOCK).to(left.dtype)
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
    QUANT: tl.constexpr,
    bias: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    GEMV_CONFIG: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For one token, all the time goes to reading the weights. So each program can afford to norm the token itself."""
    first = tl.program_id(0) * GEMV_CONFIG.rows
    rows = weight_rows(first + tl.arange(0, GEMV_CONFIG.rows), OUTPUTS, EPILOGUE.gated)
    total = multiply_token(x, matrix, rows, gains, eps, QUANT, INPUTS, GEMV_CONFIG, USE_PDL)
    _finish(output, total, bias, tl.arange(0, 1), 1, first, OUTPUTS, EPILOGUE)


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    output: tl.tensor,
    x: tl.tensor,
    matrix: tl.tuple,
    QUANT: tl.constexpr,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    RAGGED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each tile of the product."""
    token_tile, output_tile = locate_tile(tl.program_id(0), tl.cdiv(tokens, BLOCK_M), tl.cdiv(outputs, BLOCK_N), 8)
    first = output_tile * BLOCK_N
    rows = token_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    weights = weight_rows(first + tl.arange(0, BLOCK_N), outputs, EPILOGUE.gated)
    pdl_wait(USE_PDL)
    sums = multiply_tile(x + rows.to(tl.int64) * inputs, rows < tokens, matrix, weights, inputs, QUANT, BLOCK_K, RAGGED)
    _finish(output, sums, bias, rows, tokens, first, outputs, EPILOGUE)


@triton.jit(do_not_specialize=["tokens"])
def by_head_kernel(
    output: tl.tensor,
    x: tl.tensor,
    stack: tl.tuple,
    QUANT: tl.constexpr,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each square tile of each head's product."""
    rows = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(2)
    weights = head * OUTPUTS + weight_rows(columns, OUTPUTS, False)
    pdl_wait(USE_PDL)
    sums = multiply_tile(
        x + rows * TOKEN_STRIDE + head * HEAD_STRIDE, rows < tokens, stack, weights, INPUTS, QUANT, BLOCK, True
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
    USE_PDL: tl.constexpr,
) -> None:
    """A large gated product. `halves` is the matrix as [2, width, inputs].

    There is one program for each processor, and TMA fetches its next tile while it finishes the last.
    """
    BLOCK_M: tl.constexpr = output.block_shape[0]
    BLOCK_WIDTH: tl.constexpr = output.block_shape[1]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    token_tiles = tl.cdiv(tokens, BLOCK_M)
    output_tiles = tl.cdiv(width, BLOCK_WIDTH)
    pdl_wait(USE_PDL)
    for tile in tl.range(tl.program_id(0), token_tiles * output_tiles, tl.num_programs(0), flatten=True):
        token_tile, output_tile = locate_tile(tile, token_tiles, output_tiles, 16)
        row = token_tile * BLOCK_M
        first = output_tile * BLOCK_WIDTH
        sums = tl.zeros([BLOCK_M, 2 * BLOCK_WIDTH], tl.float32)
        for start in range(0, inputs, BLOCK_K):
            weights = halves.load([0, first, start]).reshape(2 * BLOCK_WIDTH, BLOCK_K)
            sums = tl.dot(x.load([row, start]), tl.trans(weights), sums)
        gate, up = sums.reshape(BLOCK_M, 2, BLOCK_WIDTH).permute(0, 2, 1).split()
        if bias is not None:
            columns = first + tl.arange(0, BLOCK_WIDTH)
            gate += tl.load(bias + columns, columns < width).to(tl.float32)
            up += tl.load(bias + width + columns, columns < width).to(tl.float32)
        output.store([row, first], (activate(gate, ACTIVATION) * up).to(output.dtype))
