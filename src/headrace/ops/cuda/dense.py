"""Chooses how each linear layer is computed, and launches it."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.cuda.elementwise import norm_kernel, swiglu_kernel
from headrace.ops.cuda.gpu import Gpu, ceil_div, next_power_of_two
from headrace.ops.cuda.products import gemv_kernel, matmul_kernel
from headrace.ops.interface import Matrix, Norm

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


def beats_cublas(tokens: int, outputs: int, inputs: int, gated: bool) -> bool:
    """Our product is the slower at arithmetic, but it joins the chain of launches and saves SwiGLU's pass."""
    return tokens <= (256 if outputs * inputs <= SMALL_MATRIX else 128) or (gated and tokens >= 2048 > inputs)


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
        tokens = next_power_of_two(tokens)  # so that start-up can try every choice
        if self._batch_invariant or beats_cublas(tokens, matrix.outputs, matrix.inputs, gated):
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

    def _swiglu(self, x: Tensor) -> Tensor:
        tokens, width = x.shape[0], x.shape[1] // 2
        output = x.new_empty(tokens, width)
        block = min(1024, next_power_of_two(width))
        swiglu_kernel[(tokens * ceil_div(width, block),)](output, x, width, block, **self._gpu.chain)
        return output


def _output(x: Tensor, matrix: Matrix, gated: bool, residual: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], matrix.outputs // 2 if gated else matrix.outputs) if residual is None else residual
