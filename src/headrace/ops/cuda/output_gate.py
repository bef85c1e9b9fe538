"""The output gate of attention and Gated DeltaNet, with an optional RMSNorm."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.sizes import ceil_div
from headrace.ops.types import Norm

BLOCK_ELEMENTS = 2048


def gate(gpu: Gpu, x: Tensor, gates: Tensor, norm: Norm | None, swish: bool) -> None:
    size = len(norm.weight) if norm else gates.shape[2]
    heads, padded = x.shape[1] // size, next_power_of_two(size)
    block = min(next_power_of_two(heads), ceil_div(BLOCK_ELEMENTS, padded))
    gate_kernel[(len(x), ceil_div(heads, block))](
        x, gates, *((norm.weight, norm.eps) if norm else (None, 0.0)), swish, *gates.stride()[:2],
        gates.shape[2] // size, heads, size, padded, block, **gpu.pdl,
    )  # fmt: skip


@triton.jit
def gate_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    SWISH: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    PART_STRIDE: tl.constexpr,
    PART_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and block of heads."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    elements = tl.arange(0, PADDED)[None, :]
    inside = (heads < HEADS) & (elements < SIZE)
    x += (token * HEADS + heads) * SIZE + elements
    gates += token * TOKEN_STRIDE + heads // PART_HEADS * PART_STRIDE + heads % PART_HEADS * SIZE + elements
    pdl_wait(USE_PDL)
    tile = tl.load(x, inside, 0.0).to(tl.float32)
    logits = tl.load(gates, inside, 0.0).to(tl.float32)
    if weight is not None:
        tile *= tl.rsqrt(tl.sum(tile * tile, 1) / SIZE + eps)[:, None]
        tile *= tl.load(weight + elements, elements < SIZE, 0.0).to(tl.float32)
    if SWISH:
        tile *= logits
    tl.store(x, tile * tl.sigmoid(logits), inside)
