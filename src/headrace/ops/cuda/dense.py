"""Chooses how each linear layer is computed, and launches it."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.ops.cuda.elementwise import norm_kernel, swiglu_kernel
from headrace.ops.cuda.gpu import Gpu, ceil_div, next_power_of_two
from headrace.ops.cuda.products import gated_kernel, gemv_kernel, matmul_kernel
from headrace.ops.interface import MANY_TOKENS, Matrix, Norm

SMALL_MATRIX = 1 << 23  # elements; its product is so short that launching it is much of the time
FEWEST_BUSY = 0.7  # of the processors; a tile that makes fewer programs is too large


class Tile(NamedTuple):
    tokens: int
    outputs: int
    input_bytes: int
    warps: int
    stages: int

    @property
    def stage_bytes(self) -> int:
        return (self.tokens + self.outputs) * self.input_bytes


# From large to small. These, and the limits below, come from sweeps on an H100.
TILES = (
    Tile(256, 128, 128, 8, 4),
    Tile(128, 128, 128, 8, 6),
    Tile(64, 128, 256, 4, 4),
    Tile(64, 64, 256, 4, 6),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 16, 512, 4, 4),
)
GATED_TILE = Tile(128, 256, 128, 8, 3)


def beats_cublas(tokens: int, outputs: int, inputs: int) -> bool:
    """Our product is the slower at arithmetic, but it joins the chain of launches."""
    return tokens <= (256 if outputs * inputs <= SMALL_MATRIX else 128)


def suits_gated_kernel(gpu: Gpu, tokens: int, matrix: Matrix) -> bool:
    """It is as fast as cuBLAS and saves SwiGLU's pass, given 16-bit rows that TMA can copy, and tiles for all."""
    tiles = tokens // GATED_TILE.tokens * (matrix.outputs // GATED_TILE.outputs)
    aligned = matrix.data.itemsize == 2 and matrix.inputs % 8 == matrix.outputs % 16 == 0
    return gpu.tma and aligned and tokens > GATED_TILE.tokens and tiles >= 1.4 * gpu.processors


@cache
def choose_tile(gpu: Gpu, tokens: int, outputs: int) -> Tile:
    shortest = TILES[-1].tokens
    for tile in TILES:
        programs = ceil_div(tokens, tile.tokens) * ceil_div(outputs, tile.outputs)
        if programs >= FEWEST_BUSY * gpu.processors and tile.tokens <= max(tokens, shortest):
            break
    stages = 8 if tokens <= shortest else tile.stages  # no weight is read twice, so all wait for memory
    return tile._replace(stages=min(stages, gpu.shared_bytes // tile.stage_bytes))


def choose_strip(inputs: int) -> tuple[int, int, int]:
    """For one token: the rows of the matrix that a program takes, the columns that it reads at once, and its warps."""
    if inputs <= 1024:
        return 8, min(512, next_power_of_two(inputs)), 4
    return (4, 2048, 8) if inputs <= 8192 else (2, 4096, 8)


class Dense:
    def __init__(self, gpu: Gpu, batch_invariant: bool) -> None:
        self._gpu = gpu
        self._batch_invariant = batch_invariant

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        tokens, width = x.shape
        output = torch.empty_like(x)
        block = next_power_of_two(width)
        warps = min(16, max(1, block // 256))
        norm_kernel[(tokens,)](output, x, *norm, width, block, num_warps=warps, **self._gpu.chain)
        return output

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, norm: Norm | None, gated: bool, residual: Tensor | None
    ) -> Tensor:
        tokens = x.shape[0]
        if tokens == 1 and not self._batch_invariant:
            return self._gemv(x, matrix, bias, norm, gated, residual)
        x = self.norm(x, norm) if norm else x
        tokens = min(next_power_of_two(tokens), MANY_TOKENS)
        if gated and not self._batch_invariant and suits_gated_kernel(self._gpu, tokens, matrix):
            return self._gated(x, matrix, bias, GATED_TILE._replace(stages=4) if tokens <= 256 else GATED_TILE)
        if self._batch_invariant or beats_cublas(tokens, matrix.outputs, matrix.inputs):
            return self._matmul(x, matrix, bias, gated, residual, choose_tile(self._gpu, tokens, matrix.outputs))
        if residual is not None:
            return (residual if bias is None else residual.add_(bias)).addmm_(x, matrix.data.T)
        output = functional.linear(x, matrix.data, bias)
        return self._swiglu(output) if gated else output

    def _gemv(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, norm: Norm | None, gated: bool, residual: Tensor | None
    ) -> Tensor:
        output = _output(x, matrix, gated, residual)
        rows, columns, warps = choose_strip(matrix.inputs)
        gemv_kernel[(ceil_div(matrix.outputs, rows),)](
            output, x, matrix.data, bias, *(norm or (None, 0.0)), matrix.outputs, matrix.inputs,
            gated, residual is not None, rows, columns, num_warps=warps, **self._gpu.chain,
        )  # fmt: skip
        return output

    def _matmul(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, gated: bool, residual: Tensor | None, tile: Tile
    ) -> Tensor:
        output = _output(x, matrix, gated, residual)
        tokens, columns = x.shape[0], tile.input_bytes // x.itemsize
        matmul_kernel[(ceil_div(tokens, tile.tokens) * ceil_div(matrix.outputs, tile.outputs),)](
            output, x, matrix.data, bias, tokens, matrix.outputs, matrix.inputs, matrix.inputs % columns != 0,
            gated, residual is not None, tile.tokens, tile.outputs, columns,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.chain,
        )  # fmt: skip
        return output

    def _gated(self, x: Tensor, matrix: Matrix, bias: Tensor | None, tile: Tile) -> Tensor:
        output = _output(x, matrix, gated=True, residual=None)
        (tokens, width), columns = output.shape, tile.input_bytes // x.itemsize
        gated_kernel[(self._gpu.processors,)](
            TensorDescriptor.from_tensor(output, [tile.tokens, tile.outputs // 2]),
            TensorDescriptor.from_tensor(x, [tile.tokens, columns]),
            TensorDescriptor.from_tensor(matrix.data.view(2, width, -1), [2, tile.outputs // 2, columns]),
            bias, tokens, width, matrix.inputs, num_warps=tile.warps, num_stages=tile.stages, **self._gpu.chain,
        )  # fmt: skip
        return output

    def _swiglu(self, x: Tensor) -> Tensor:
        tokens, width = x.shape[0], x.shape[1] // 2
        output = x.new_empty(tokens, width)
        block = min(1024, next_power_of_two(width))
        swiglu_kernel[(tokens * ceil_div(width, block),)](output, x, width, block, **self._gpu.chain)
        return output


def _output(x: Tensor, matrix: Matrix, gated: bool, residual: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], matrix.outputs // 2 if gated else matrix.outputs) if residual is None else residual
