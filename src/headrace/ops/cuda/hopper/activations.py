"""Quantises a GEMM's inputs to 8 bits, with a scale for each token, in one pass with the norm before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.norm_activation import load_normed
from headrace.ops.types import Norm


def quantize_per_token(gpu: Gpu, x: Tensor, dtype: torch.dtype, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    """The codes, and their scales, as `quantize` makes them."""
    tokens, width = x.shape
    codes, scales = x.new_empty(tokens, width, dtype=dtype), x.new_empty(tokens, dtype=torch.float32)
    block = next_power_of_two(width)
    quantize_per_token_kernel[(tokens,)](
        codes, scales, x, *(norm or (None, 0.0, False, None)), x.stride(0), width, block,
        num_warps=min(16, max(1, block // 1024 * 2)), **gpu.pdl,
    )  # fmt: skip
    return codes, scales


@triton.jit
def quantize_per_token_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    CENTERS: tl.constexpr,
    bias: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token."""
    INTEGERS: tl.constexpr = codes.dtype.element_ty == tl.int8
    token = tl.program_id(0).to(tl.int64)
    row = load_normed(x + token * STRIDE, weight, eps, CENTERS, bias, WIDTH, BLOCK, USE_PDL)
    row = row.to(x.dtype.element_ty).to(tl.float32)
    # Compared as integers, a NaN is the largest. So it reaches the scale, and from there every output of the token.
    peak = tl.max(row.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
    scale = tl.where(peak == 0, 1.0, peak / (127.0 if INTEGERS else 448.0))
    row *= 1 / scale
    if INTEGERS:
        row = (row + 1.5 * 2**23).to(tl.int32, bitcast=True)  # rounded into the lowest bits
    columns = tl.arange(0, BLOCK)
    tl.store(codes + token * WIDTH + columns, row.to(codes.dtype.element_ty), columns < WIDTH)
    tl.store(scales + token, scale)
