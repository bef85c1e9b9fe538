"""Fused MoE's two grouped GEMMs, and the sum over a token's experts. Outputs have a row for each token-expert pair.

Weights are [EXPERTS, N, K]. The gate_up GEMM has GATING, reads x[tokens, K] and writes [pairs, N / 2]. The down GEMM
has none, reads x[pairs, K] and writes [pairs, N].
"""

import triton
import triton.language as tl

from headrace.ops.cuda.attention.layout import find_tile
from headrace.ops.cuda.gemm.dequant import weight_rows
from headrace.ops.cuda.gemm.gemv import gemv_tile
from headrace.ops.cuda.gemm.matmul import gemm_tile
from headrace.ops.cuda.norm_activation import activate
from headrace.ops.cuda.pdl import pdl_wait


@triton.jit
def _epilogue(
    output: tl.tensor,
    acc: tl.tensor,
    bias: tl.tensor,
    lora_delta: tl.tensor,
    rows: tl.tensor,
    topk_weights: tl.tensor,
    pairs: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    GATING: tl.constexpr,
) -> None:
    """`acc` has a row for each of `pairs`, and a column for each of the stack's `rows`."""
    WIDTH: tl.constexpr = N if GATING is None else N // 2
    # Where K is one block, Triton would make a plain addend the dot's initial sum, and in some tiles only.
    if bias is not None:
        acc = tl.fma(acc, 1.0, tl.load(bias + rows).to(tl.float32)[None, :])
    if lora_delta is not None:
        delta = tl.load(lora_delta + pairs[:, None].to(tl.int64) * N + rows[None, :] % N, real[:, None], 0.0)
        acc = tl.fma(acc, 1.0, delta.to(tl.float32))
    if GATING is not None:
        if GATING.weighs_inputs:
            acc *= tl.load(topk_weights + pairs, real, 0.0)[:, None]
        gate, up = tl.split(tl.reshape(acc, [acc.shape[0], acc.shape[1] // 2, 2]))
        if GATING.limit > 0:
            gate = tl.minimum(gate, GATING.limit)
            up = tl.minimum(tl.maximum(up, -GATING.limit), GATING.limit)
        acc = activate(gate * GATING.slope, GATING.activation) * (1 / GATING.slope) * (up + GATING.shift)
        first //= 2
    columns = first + tl.arange(0, acc.shape[1])[None, :]
    tl.store(output + pairs[:, None].to(tl.int64) * WIDTH + columns, acc, real[:, None] & (columns < WIDTH))


@triton.jit
def expert_gemv_kernel(
    output: tl.tensor,
    x: tl.tensor,
    stack: tl.tuple,
    QUANT: tl.constexpr,
    bias: tl.tensor,
    lora_delta: tl.tensor,
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATING: tl.constexpr,
    CONFIG: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For one token, nothing needs sorting. One program for each block of N and each pair."""
    GATED: tl.constexpr = GATING is not None
    first = tl.program_id(0) * CONFIG.block_n
    pair = tl.program_id(1)
    if GATED:  # the kernel before this one writes the ids
        pdl_wait(USE_PDL)
    expert = tl.load(topk_ids + pair).to(tl.int64)
    if (expert < 0) | (expert >= EXPERTS):
        pdl_wait(USE_PDL and not GATED)
        return
    rows = expert * N + weight_rows(first + tl.arange(0, CONFIG.block_n), N, GATED)
    token = x if GATED else x + pair * K
    acc = gemv_tile(token, stack, rows, None, 0.0, QUANT, K, CONFIG, USE_PDL and not GATED)
    pairs = pair + tl.arange(0, 1)
    _epilogue(output, acc, bias, lora_delta, rows, topk_weights, pairs, pairs >= 0, first, N, GATING)


@triton.jit
def expert_matmul_kernel(
    output: tl.tensor,
    x: tl.tensor,
    stack: tl.tuple,
    QUANT: tl.constexpr,
    bias: tl.tensor,
    lora_delta: tl.tensor,
    topk_weights: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATING: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each block of N and each tile of one expert's pairs. Those past the last tile idle."""
    GATED: tl.constexpr = GATING is not None
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    first = tl.program_id(0) % BLOCKS * BLOCK_N
    tile = tl.program_id(0) // BLOCKS
    pdl_wait(USE_PDL)
    expert, offset, tiles = find_tile(starts, EXPERTS, tile, 1, 0, BLOCK_M)
    if tile >= tiles:
        return
    offsets = tl.load(starts + expert) + offset + tl.arange(0, BLOCK_M)
    real = offsets < tl.load(starts + expert + 1)
    pairs = tl.load(order + offsets, real, 0)
    tokens = x + (pairs // TOP_K if GATED else pairs).to(tl.int64) * K
    rows = expert.to(tl.int64) * N + weight_rows(first + tl.arange(0, BLOCK_N), N, GATED)
    acc = gemm_tile(tokens, real, stack, rows, K, QUANT, BLOCK_K, K % BLOCK_K != 0)
    _epilogue(output, acc, bias, lora_delta, rows, topk_weights, pairs, real, first, N, GATING)


@triton.jit
def combine_kernel(
    residual: tl.tensor,
    outputs: tl.tensor,
    x: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and block of columns. If WEIGHTED, `outputs` include the top-k weights."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    pdl_wait(USE_PDL)
    total = tl.load(residual + token * WIDTH + columns, inside).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(topk_ids + pair)
        weight = tl.where(expert >= 0, tl.load(topk_weights + pair), 0.0)
        output = tl.load(outputs + pair * WIDTH + columns, inside & (expert >= 0) & (expert < EXPERTS), 0.0)
        passed = tl.load(x + token * WIDTH + columns, inside & (expert >= EXPERTS), 0.0)
        total += output.to(tl.float32) * (1.0 if WEIGHTED else weight) + passed.to(tl.float32) * weight
    tl.store(residual + token * WIDTH + columns, total, inside)
