"""The two products of an expert layer, and the sum of a token's experts. Outputs have a row for each pair.

The first product has GATING, and reads a row for each token. The second has none, and reads one for each pair.
"""

import triton
import triton.language as tl

from headrace.ops.cuda.attention.layout import find_tile
from headrace.ops.cuda.gemm.dequant import weight_rows
from headrace.ops.cuda.gemm.gemv import multiply_token
from headrace.ops.cuda.gemm.matmul import multiply_tile
from headrace.ops.cuda.norm_activation import activate
from headrace.ops.cuda.pdl import pdl_wait


@triton.jit
def _finish(
    output: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    rows: tl.tensor,
    shares: tl.tensor,
    pairs: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATING: tl.constexpr,
) -> None:
    """`sums` has a row for each of `pairs`, and a column for each of the stack's `rows`."""
    WIDTH: tl.constexpr = OUTPUTS if GATING is None else OUTPUTS // 2
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)
    if gains is not None:
        sums += tl.load(gains + pairs[:, None].to(tl.int64) * OUTPUTS + rows[None, :] % OUTPUTS, real[:, None], 0.0)
    if GATING is not None:
        if GATING.weighs_inputs:
            sums *= tl.load(shares + pairs, real, 0.0)[:, None]
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        if GATING.limit > 0:
            gate = tl.minimum(gate, GATING.limit)
            up = tl.minimum(tl.maximum(up, -GATING.limit), GATING.limit)
        sums = activate(gate * GATING.slope, GATING.activation) * (1 / GATING.slope) * (up + GATING.shift)
        first //= 2
    columns = first + tl.arange(0, sums.shape[1])[None, :]
    tl.store(output + pairs[:, None].to(tl.int64) * WIDTH + columns, sums, real[:, None] & (columns < WIDTH))


@triton.jit
def expert_gemv_kernel(
    output: tl.tensor,
    x: tl.tensor,
    stack: tl.tuple,
    QUANT: tl.constexpr,
    bias: tl.tensor,
    gains: tl.tensor,
    shares: tl.tensor,
    ids: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATING: tl.constexpr,
    GEMV_CONFIG: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For one token, nothing needs sorting. One program for each strip of outputs and each pair."""
    GATED: tl.constexpr = GATING is not None
    first = tl.program_id(0) * GEMV_CONFIG.rows
    pair = tl.program_id(1)
    if GATED:  # the kernel before this one writes the ids
        pdl_wait(USE_PDL)
    expert = tl.load(ids + pair).to(tl.int64)
    if (expert < 0) | (expert >= EXPERTS):
        pdl_wait(USE_PDL and not GATED)
        return
    rows = expert * OUTPUTS + weight_rows(first + tl.arange(0, GEMV_CONFIG.rows), OUTPUTS, GATED)
    token = x if GATED else x + pair * INPUTS
    sums = multiply_token(token, stack, rows, None, 0.0, QUANT, INPUTS, GEMV_CONFIG, USE_PDL and not GATED)
    pairs = pair + tl.arange(0, 1)
    _finish(output, sums, bias, gains, rows, shares, pairs, pairs >= 0, first, OUTPUTS, GATING)


@triton.jit
def expert_matmul_kernel(
    output: tl.tensor,
    x: tl.tensor,
    stack: tl.tuple,
    QUANT: tl.constexpr,
    bias: tl.tensor,
    gains: tl.tensor,
    shares: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATING: tl.constexpr,
    ROUTES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each block of outputs and each tile of one expert's pairs. Those past the last tile idle."""
    GATED: tl.constexpr = GATING is not None
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    first = tl.program_id(0) % BLOCKS * BLOCK_N
    tile = tl.program_id(0) // BLOCKS
    pdl_wait(USE_PDL)
    expert, offset, tiles = find_tile(starts, EXPERTS, tile, 1, 0, BLOCK_M)
    if tile >= tiles:
        return
    places = tl.load(starts + expert) + offset + tl.arange(0, BLOCK_M)
    real = places < tl.load(starts + expert + 1)
    pairs = tl.load(order + places, real, 0)
    tokens = x + (pairs // ROUTES if GATED else pairs).to(tl.int64) * INPUTS
    rows = expert.to(tl.int64) * OUTPUTS + weight_rows(first + tl.arange(0, BLOCK_N), OUTPUTS, GATED)
    sums = multiply_tile(tokens, real, stack, rows, INPUTS, QUANT, BLOCK_K, INPUTS % BLOCK_K != 0)
    _finish(output, sums, bias, gains, rows, shares, pairs, real, first, OUTPUTS, GATING)


@triton.jit
def combine_kernel(
    residual: tl.tensor,
    outputs: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    ROUTES: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHED: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and block of columns. If WEIGHED, `outputs` have had their weights already."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    pdl_wait(USE_PDL)
    total = tl.load(residual + token * WIDTH + columns, inside).to(tl.float32)
    for place in tl.static_range(ROUTES):
        pair = token * ROUTES + place
        expert = tl.load(ids + pair)
        share = tl.where(expert >= 0, tl.load(shares + pair), 0.0)
        output = tl.load(outputs + pair * WIDTH + columns, inside & (expert >= 0) & (expert < EXPERTS), 0.0)
        passed = tl.load(x + token * WIDTH + columns, inside & (expert >= EXPERTS), 0.0)
        total += output.to(tl.float32) * (1.0 if WEIGHED else share) + passed.to(tl.float32) * share
    tl.store(residual + token * WIDTH + columns, total, inside)
