"""Norm, activation and mean pooling kernels. Arithmetic is in float32."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.activation import Activation
from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.sizes import ceil_div
from headrace.ops.types import Norm

NONE, SILU, GELU, GELU_TANH, QUICK_GELU, RELU, RELU_SQUARED, TANH = (tl.constexpr(int(each)) for each in Activation)


def apply_norm(gpu: Gpu, x: Tensor, norm: Norm, in_place: bool = False, residual: Tensor | None = None) -> Tensor:
    tokens, width = x.shape
    output = residual if residual is not None else x if in_place else x.new_empty(tokens, width)
    block = next_power_of_two(width)
    norm_kernel[(tokens,)](
        output, x, *norm, residual is not None, output.stride(0), x.stride(0), width, block,
        num_warps=min(16, max(1, block // 256)), **gpu.pdl,
    )  # fmt: skip
    return output


def activate_outputs(gpu: Gpu, x: Tensor, activation: int, gated: bool) -> Tensor:
    output = x.new_empty(len(x), x.shape[1] // 2) if gated else x
    tokens, width = output.shape
    block = min(1024, next_power_of_two(width))
    activate_kernel[(tokens * ceil_div(width, block),)](output, x, activation, gated, width, block, **gpu.pdl)
    return output


def average_rows(gpu: Gpu, x: Tensor, lasts: Tensor, positions: Tensor) -> Tensor:
    output, block = x.new_empty(len(lasts), x.shape[1]), 128
    average_kernel[(len(lasts), ceil_div(x.shape[1], block))](
        output, x, lasts, positions, x.shape[1], 32, block, **gpu.pdl
    )
    return output


@triton.jit
def load_normed(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    CENTERS: tl.constexpr,
    bias: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    """One token, which it waits for, with zeros past its end. Without a weight there is no norm."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if weight is not None:
        gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    pdl_wait(USE_PDL)
    row = tl.load(x + columns, inside, 0.0).to(tl.float32)
    if CENTERS:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    if weight is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain
    if bias is not None:
        row += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    return row


@triton.jit
def norm_kernel(
    output: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    CENTERS: tl.constexpr,
    bias: tl.tensor,
    ADDS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    token = tl.program_id(0).to(tl.int64)
    row = load_normed(x + token * STRIDE, weight, eps, CENTERS, bias, WIDTH, BLOCK, USE_PDL)
    output += token * OUTPUT_STRIDE + columns
    if ADDS:
        row += tl.load(output, inside).to(tl.float32)
    tl.store(output, row, inside)


@triton.jit
def hyperbolic_tangent(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x * (1 + square * (square * (square * (-17 / 315) + 2 / 15) - 1 / 3))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)  # the second loses its digits near 0


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SILU:
        x *= tl.sigmoid(x)
    elif ACTIVATION == GELU:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    elif ACTIVATION == GELU_TANH:
        x *= tl.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))
    elif ACTIVATION == QUICK_GELU:
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == RELU:
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == RELU_SQUARED:
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == TANH:
        x = hyperbolic_tangent(x)
    return x


@triton.jit
def activate_kernel(
    output: tl.tensor,
    x: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and block of the output's columns."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x += token * (2 * WIDTH if GATED else WIDTH) + columns
    pdl_wait(USE_PDL)
    row = activate(tl.load(x, inside).to(tl.float32), ACTIVATION)
    if GATED:
        row *= tl.load(x + WIDTH, inside).to(tl.float32)
    tl.store(output + token * WIDTH + columns, row, inside)


@triton.jit
def average_kernel(
    output: tl.tensor,
    x: tl.tensor,
    lasts: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each row and block of columns."""
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    last = tl.load(lasts + tl.program_id(0))
    length = tl.load(positions + last).to(tl.int32) + 1
    sums = tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32)
    pdl_wait(USE_PDL)
    for first in range(0, length, BLOCK_TOKENS):
        offsets = first + tl.arange(0, BLOCK_TOKENS)[:, None]
        inside = (offsets < length) & (columns[None, :] < WIDTH)
        sums += tl.load(x + (last + 1 - length + offsets) * WIDTH + columns[None, :], inside, 0.0)
    tl.store(output + tl.program_id(0) * WIDTH + columns, tl.sum(sums, 0) / length, columns < WIDTH)
