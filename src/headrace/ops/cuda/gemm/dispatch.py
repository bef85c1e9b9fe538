"""Chooses the GEMM or GEMV kernel for each linear layer, and launches it."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.ops.activation import Activation
from headrace.ops.cuda.gemm.dequant import arguments_of, dequantize_kernel
from headrace.ops.cuda.gemm.gemv import choose_gemv_config
from headrace.ops.cuda.gemm.matmul import Epilogue, by_head_kernel, gated_kernel, gemv_kernel, matmul_kernel
from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.hopper.gemm import gemm_for
from headrace.ops.cuda.hopper.gemm_config import MOST_PLAIN_TOKENS, GemmProblem, find_problem
from headrace.ops.cuda.norm_activation import activate_kernel, average_kernel, norm_kernel
from headrace.ops.cuda.tiles import Tile
from headrace.ops.interface import MANY_TOKENS
from headrace.ops.moe_types import Gating
from headrace.ops.sizes import ceil_div
from headrace.ops.types import Matrix, Norm

SMALL_MATRIX = 1 << 23  # elements; its GEMM is so short that launching it is much of the time
DEQUANT_TOKENS = {4: 512, 8: 1024}  # by bits: from here on a matrix is dequantised once, and not for each M tile
FEWEST_BUSY = 0.7  # of the SMs; a tile that makes fewer programs is too large


# From large to small. These, and the limits below, come from sweeps on an H100.
TILES = (
    Tile(256, 128, 128, 8, 4),
    Tile(128, 128, 128, 8, 6),
    Tile(64, 128, 256, 4, 4),
    Tile(64, 64, 256, 4, 6),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 16, 512, 4, 4),
)
DEQUANT_TILES = (
    Tile(128, 64, 256, 4, 3),
    Tile(64, 64, 256, 4, 4),
    Tile(32, 64, 512, 4, 4),
    Tile(16, 64, 256, 4, 4),
    Tile(16, 32, 512, 4, 4),
)
GATED_TILE = Tile(128, 256, 128, 8, 3)
MIXED_TILE = Tile(64, 16, 256, 4, 3)  # for any number of tokens, since BLOCK_K decides the order of the sums


def tuning_tokens(x: Tensor) -> int:
    return min(next_power_of_two(x.shape[0]), MANY_TOKENS)


def is_mixed(x: Tensor, matrix: Matrix) -> bool:
    """Float32 weights meet 16-bit activations."""
    return matrix.data.itemsize > x.itemsize


def beats_cublas(m: int, n: int, k: int) -> bool:
    """The Triton GEMM has the lower throughput, but it launches with PDL."""
    return m <= (256 if n * k <= SMALL_MATRIX else 128)


def suits_gated_kernel(gpu: Gpu, tokens: int, matrix: Matrix) -> bool:
    """It is as fast as cuBLAS and saves the gate's pass, given 16-bit rows that TMA can copy, and tiles for all."""
    tiles = tokens // GATED_TILE.block_m * (matrix.outputs // GATED_TILE.block_n)
    aligned = matrix.data.itemsize == 2 and matrix.inputs % 8 == matrix.outputs % 16 == 0
    return gpu.tma and aligned and tokens > GATED_TILE.block_m and tiles >= 1.4 * gpu.num_sms


@cache
def choose_tile(gpu: Gpu, m: int, n: int, quantized: bool) -> Tile:
    tiles = DEQUANT_TILES if quantized else TILES
    shortest = tiles[-1].block_m
    for tile in tiles:
        programs = ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n)
        if programs >= FEWEST_BUSY * gpu.num_sms and tile.block_m <= max(m, shortest):
            break
    if m <= shortest and not quantized:  # no weight is read twice, so all wait for memory
        tile = tile._replace(stages=8)
    return tile.within(gpu)


class GemmDispatch:
    def __init__(self, gpu: Gpu, batch_invariant: bool) -> None:
        self._gpu = gpu
        self._batch_invariant = batch_invariant

    def average(self, x: Tensor, lasts: Tensor, positions: Tensor) -> Tensor:
        output, block = x.new_empty(len(lasts), x.shape[1]), 128
        average_kernel[(len(lasts), ceil_div(x.shape[1], block))](
            output, x, lasts, positions, x.shape[1], 32, block, **self._gpu.pdl
        )
        return output

    def norm(self, x: Tensor, norm: Norm, in_place: bool = False, residual: Tensor | None = None) -> Tensor:
        tokens, width = x.shape
        output = residual if residual is not None else x if in_place else x.new_empty(tokens, width)
        block = next_power_of_two(width)
        norm_kernel[(tokens,)](
            output, x, *norm, residual is not None, output.stride(0), x.stride(0), width, block,
            num_warps=min(16, max(1, block // 256)), **self._gpu.pdl,
        )  # fmt: skip
        return output

    def by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        output, block = x.new_empty(len(x), stack.stacked * stack.outputs), 64
        by_head_kernel[(ceil_div(len(x), block), ceil_div(stack.outputs, block), stack.stacked)](
            output, x, *arguments_of(stack), len(x), *x.stride()[:2], stack.outputs, stack.inputs, block,
            num_stages=2, **self._gpu.pdl,
        )  # fmt: skip
        return output

    def exact(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        """The GEMM, with a float32 output."""
        output = x.new_empty(len(x), matrix.outputs, dtype=torch.float32)
        if len(x) == 1 and not self._batch_invariant:
            return self._gemv(output, x, matrix, bias, None, Epilogue())
        return self._matmul(output, x, matrix, bias, Epilogue())

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None,
        norm: Norm | None,
        epilogue: Epilogue,
        residual: Tensor | None,
    ) -> Tensor:
        tokens, gated = tuning_tokens(x), epilogue.gated
        use_gemv = tokens == 1 and not self._batch_invariant
        if not use_gemv and (problem := self._wgmma_problem(x, matrix, epilogue)):
            if norm and problem.x_dtype == x.dtype:
                x, norm = self.norm(x, norm), None
            output = _output(x, matrix, gated, residual)
            gemm_for(self._gpu, problem).dense(output, x, matrix, bias, norm)
            return output
        if norm and (norm.centers or norm.bias is not None or not use_gemv):
            x, norm = self.norm(x, norm), None
        if use_gemv:
            return self._gemv(_output(x, matrix, gated, residual), x, matrix, bias, norm, epilogue)
        if matrix.scheme and tokens >= DEQUANT_TOKENS[matrix.scheme.code.bits] and not self._batch_invariant:
            matrix = _dequantized(matrix, x.dtype)
        may_choose = not (self._batch_invariant or matrix.scheme or is_mixed(x, matrix))
        if may_choose and gated and suits_gated_kernel(self._gpu, tokens, matrix):
            return self._gated(
                x, matrix, bias, epilogue, GATED_TILE._replace(stages=4) if tokens <= 256 else GATED_TILE
            )
        if not may_choose or beats_cublas(tokens, matrix.outputs, matrix.inputs):
            return self._matmul(_output(x, matrix, gated, residual), x, matrix, bias, epilogue)
        if residual is not None:
            return (residual if bias is None else residual.add_(bias)).addmm_(x, matrix.data.T)
        output = functional.linear(x, matrix.data, bias)
        return self.activate(output, epilogue) if epilogue.activation or gated else output

    def _wgmma_problem(self, x: Tensor, matrix: Matrix, epilogue: Epilogue) -> GemmProblem | None:
        if self._batch_invariant or not self._gpu.wgmma or (len(x) > MOST_PLAIN_TOKENS and not matrix.scheme):
            return None
        return find_problem(
            matrix, x.dtype, epilogue.gated, Gating(activation=Activation(epilogue.activation)), epilogue.adds
        )

    def _gemv(
        self, output: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None, norm: Norm | None, epilogue: Epilogue
    ) -> Tensor:
        config = choose_gemv_config(x, matrix)
        gemv_kernel[(ceil_div(matrix.outputs, config.block_n),)](
            output, x, *arguments_of(matrix), bias, *(norm or (None, 0.0))[:2], matrix.outputs, matrix.inputs,
            epilogue, config, num_warps=config.warps, **self._gpu.pdl,
        )  # fmt: skip
        return output

    def _matmul(self, output: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
        if is_mixed(x, matrix):
            tile = MIXED_TILE
        else:
            tile = choose_tile(self._gpu, tuning_tokens(x), matrix.outputs, matrix.scheme is not None)
        tokens, block_k = x.shape[0], tile.block_k_bytes // x.itemsize
        matmul_kernel[(ceil_div(tokens, tile.block_m) * ceil_div(matrix.outputs, tile.block_n),)](
            output, x, *arguments_of(matrix), bias, tokens, matrix.outputs, matrix.inputs, matrix.inputs % block_k != 0,
            epilogue, tile.block_m, tile.block_n, block_k,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.pdl,
        )  # fmt: skip
        return output

    def _gated(self, x: Tensor, matrix: Matrix, bias: Tensor | None, epilogue: Epilogue, tile: Tile) -> Tensor:
        output = _output(x, matrix, gated=True, residual=None)
        (tokens, width), block_k = output.shape, tile.block_k_bytes // x.itemsize
        gated_kernel[(self._gpu.num_sms,)](
            TensorDescriptor.from_tensor(output, [tile.block_m, tile.block_n // 2]),
            TensorDescriptor.from_tensor(x, [tile.block_m, block_k]),
            TensorDescriptor.from_tensor(matrix.data.view(2, width, -1), [2, tile.block_n // 2, block_k]),
            bias, tokens, width, matrix.inputs, epilogue.activation,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.pdl,
        )  # fmt: skip
        return output

    def activate(self, x: Tensor, epilogue: Epilogue) -> Tensor:
        output = x.new_empty(len(x), x.shape[1] // 2) if epilogue.gated else x
        tokens, width = output.shape
        block = min(1024, next_power_of_two(width))
        activate_kernel[(tokens * ceil_div(width, block),)](output, x, *epilogue[:2], width, block, **self._gpu.pdl)
        return output


def _dequantized(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    plain = matrix.data.new_empty(matrix.outputs, matrix.inputs, dtype=dtype)
    block_n, block_k = 16, 512
    dequantize_kernel[(ceil_div(matrix.outputs, block_n), ceil_div(matrix.inputs, block_k))](
        plain, *arguments_of(matrix), matrix.outputs, matrix.inputs, block_n, block_k
    )
    return Matrix(plain, matrix.outputs, matrix.inputs)


def _output(x: Tensor, matrix: Matrix, gated: bool, residual: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], matrix.outputs // 2 if gated else matrix.outputs) if residual is None else residual
