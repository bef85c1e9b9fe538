"""Triton GEMMs with fused epilogues: output[M, N] = x[M, K] @ matrix[N, K]ᵀ, where M counts tokens.

Each output is one sum in the order of K.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headrace.ops.cuda.gemm.dequant import PLAIN, load_block_tables, load_columns, load_dequantized, weight_rows
from headrace.ops.cuda.gemm.gemv import gemv_tile
from headrace.ops.cuda.norm_activation import activate
from headrace.ops.cuda.pdl import pdl_wait


class Epilogue(NamedTuple):
    """What is fused after a GEMM: an activation, act-and-mul, or the addition to a residual."""

    activation: int = 0
    gated: bool = False
    adds: bool = False


@triton.jit
def locate_tile(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP_M: tl.constexpr) -> tl.tuple:
    """The L2 swizzle: GROUP_M tiles of tokens use a tile of weights one after the other, while it is in L2."""
    group_start = tile // (GROUP_M * tiles_n) * GROUP_M
    group_size = tl.minimum(tiles_m - group_start, GROUP_M)
    index = tile % (GROUP_M * tiles_n)
    return group_start + index % group_size, index // group_size


@triton.jit
def _epilogue(
    output: tl.tensor,
    acc: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    M: tl.tensor,
    first: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    """Applies the epilogue and stores. `acc` is a tile of the output: the given rows, and columns from `first` on."""
    if bias is not None:
        acc += tl.load(bias + weight_rows(first + tl.arange(0, acc.shape[1]), N, EPILOGUE.gated)).to(tl.float32)
    if EPILOGUE.gated:
        gate, up = tl.split(tl.reshape(acc, [acc.shape[0], acc.shape[1] // 2, 2]))
        acc = activate(gate, EPILOGUE.activation) * up
        first //= 2
        N //= 2
    else:
        acc = activate(acc, EPILOGUE.activation)
    columns = first + tl.arange(0, acc.shape[1])[None, :]
    inside = (rows[:, None] < M) & (columns < N)
    target = output + rows[:, None].to(tl.int64) * N + columns
    if EPILOGUE.adds:
        acc += tl.load(target, inside).to(tl.float32)
    tl.store(target, acc, inside)


@triton.jit
def gemm_tile(
    x_rows: tl.tensor,
    real: tl.tensor,
    matrix: tl.tuple,
    rows: tl.tensor,
    K: tl.tensor,
    QUANT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """The K loop: [BLOCK_M] pointers to rows of x, and [BLOCK_N] `rows` of the matrix -> [BLOCK_M, BLOCK_N].

    `x_rows` are masked by `real`, since many loads of one clamped row queue up in L2.

    Tensor cores take only their left operand from registers, and want 64 rows of it. So the weights go there if they
    are dequantised, or if the tokens are few.
    """
    SWAP_AB: tl.constexpr = QUANT.code != PLAIN or x_rows.shape[0] < 64
    # Three passes on tensor cores keep about 22 bits of a float32 weight, and all of a 16-bit activation.
    MIXED: tl.constexpr = matrix[0].dtype.element_ty == tl.float32 and x_rows.dtype.element_ty != tl.float32
    PRECISION: tl.constexpr = "tf32x3" if MIXED and tl.target_info.is_cuda() else "ieee"
    columns = tl.arange(0, BLOCK_K)[None, :]
    lefts = x_rows[:, None] + columns
    acc = tl.zeros([rows.shape[0], x_rows.shape[0]] if SWAP_AB else [x_rows.shape[0], rows.shape[0]], tl.float32)
    if QUANT.code != PLAIN:  # the compiler does not pipeline a load this small
        next_tables = load_block_tables(matrix, rows, 0, QUANT, BLOCK_K)
    for block in range(tl.cdiv(K, BLOCK_K)):
        start = block * BLOCK_K
        left = tl.load(lefts + start, real[:, None] & (start + columns < K) if RAGGED else real[:, None], 0.0)
        if QUANT.code == PLAIN:
            right = load_columns(matrix[0] + rows[:, None] * K, start + columns, K, RAGGED, "")
        else:
            tables = next_tables
            if QUANT.groups > 1:
                next_tables = load_block_tables(matrix, rows, block + 1, QUANT, BLOCK_K)
            right = load_dequantized(matrix, tables, rows, block, QUANT, BLOCK_K).to(left.dtype)
        left = left.to(right.dtype)
        if SWAP_AB:
            left, right = right, left
        acc = tl.dot(left, tl.trans(right), acc, input_precision=PRECISION)
    return tl.trans(acc) if SWAP_AB else acc


@triton.jit
def gemv_kernel(
    output: tl.tensor,
    x: tl.tensor,
    matrix: tl.tuple,
    QUANT: tl.constexpr,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EPILOGUE: tl.constexpr,
    CONFIG: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """x[1, K] @ matrix[N, K]ᵀ. It is memory-bound, so each program can afford to norm the token itself."""
    first = tl.program_id(0) * CONFIG.block_n
    rows = weight_rows(first + tl.arange(0, CONFIG.block_n), N, EPILOGUE.gated)
    total = gemv_tile(x, matrix, rows, norm_weight, eps, QUANT, K, CONFIG, USE_PDL)
    _epilogue(output, total, bias, tl.arange(0, 1), 1, first, N, EPILOGUE)


@triton.jit(do_not_specialize=["M"])
def matmul_kernel(
    output: tl.tensor,
    x: tl.tensor,
    matrix: tl.tuple,
    QUANT: tl.constexpr,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    RAGGED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """x[M, K] @ matrix[N, K]ᵀ, with one program for each [BLOCK_M, BLOCK_N] tile. RAGGED: K % BLOCK_K != 0."""
    tile_m, tile_n = locate_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), 8)
    first = tile_n * BLOCK_N
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    weights = weight_rows(first + tl.arange(0, BLOCK_N), N, EPILOGUE.gated)
    pdl_wait(USE_PDL)
    acc = gemm_tile(x + rows.to(tl.int64) * K, rows < M, matrix, weights, K, QUANT, BLOCK_K, RAGGED)
    _epilogue(output, acc, bias, rows, M, first, N, EPILOGUE)


@triton.jit(do_not_specialize=["M"])
def by_head_kernel(
    output: tl.tensor,
    x: tl.tensor,
    stack: tl.tuple,
    QUANT: tl.constexpr,
    M: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """x[M, heads, K] and stack[heads, N, K] -> [M, heads * N]. One program for each square tile of each head."""
    rows = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(2)
    weights = head * N + weight_rows(columns, N, False)
    pdl_wait(USE_PDL)
    acc = gemm_tile(x + rows * TOKEN_STRIDE + head * HEAD_STRIDE, rows < M, stack, weights, K, QUANT, BLOCK, True)
    target = output + (rows[:, None] * tl.num_programs(2) + head) * N + columns[None, :]
    tl.store(target, acc, (rows[:, None] < M) & (columns[None, :] < N))


@triton.jit(do_not_specialize=["M"])
def gated_kernel(
    output: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    halves: tl.tensor_descriptor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ACTIVATION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A large GEMM with act-and-mul: x[M, K] and `halves`, the gate and up weights as [2, N, K] -> [M, N].

    It is persistent: there is one program for each SM, and TMA fetches its next tile while it finishes the last.
    """
    BLOCK_M: tl.constexpr = output.block_shape[0]
    BLOCK_N: tl.constexpr = output.block_shape[1]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    tiles_m = tl.cdiv(M, BLOCK_M)
    tiles_n = tl.cdiv(N, BLOCK_N)
    pdl_wait(USE_PDL)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n, 16)
        row = tile_m * BLOCK_M
        first = tile_n * BLOCK_N
        acc = tl.zeros([BLOCK_M, 2 * BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            weights = halves.load([0, first, start]).reshape(2 * BLOCK_N, BLOCK_K)
            acc = tl.dot(x.load([row, start]), tl.trans(weights), acc)
        gate, up = acc.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        if bias is not None:
            columns = first + tl.arange(0, BLOCK_N)
            gate += tl.load(bias + columns, columns < N).to(tl.float32)
            up += tl.load(bias + N + columns, columns < N).to(tl.float32)
        output.store([row, first], (activate(gate, ACTIVATION) * up).to(output.dtype))
