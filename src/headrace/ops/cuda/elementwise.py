"""The passes between matrix products, each fused into one kernel. Arithmetic is in float32."""

import triton
import triton.language as tl

from headrace.ops.cuda.chain import await_inputs


@triton.jit
def norm_kernel(
    output: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    CENTERS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each token."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    token = tl.program_id(0).to(tl.int64)
    gain = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(CHAINED)
    row = tl.load(x + token * STRIDE + columns, inside, 0.0).to(tl.float32)
    if CENTERS:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    tl.store(output + token * OUTPUT_STRIDE + columns, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain, inside)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def swiglu_kernel(
    output: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """One program for each token and block of columns."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(CHAINED)
    gate = tl.load(x + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(x + token * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(output + token * WIDTH + columns, swiglu(gate, up), inside)
