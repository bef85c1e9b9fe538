"""Compressed KV (DeepSeek-V4), whose heads are keys and values at once: RoPE, store and compress kernels."""

from typing import Any

import triton
import triton.language as tl

from headrace.ops.cuda.attention.layout import find_entries
from headrace.ops.cuda.attention.softmax import LOWEST
from headrace.ops.cuda.fp8 import as_bytes, divide_by_scale, store_rounded
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.types import Norm, PagedCache, RopeCache

BLOCK_ROWS = tl.constexpr(8)


def values_of(cache: PagedCache) -> tuple[Any, ...]:
    return as_bytes(cache.values), cache.table, cache.table.stride(0)


def rotary_of(norm: Norm | None, rope_cache: RopeCache) -> tuple[Any, ...]:
    return *((norm.weight, norm.eps) if norm else (None, 0.0)), rope_cache.angles, rope_cache.angles.shape[1]


@triton.jit
def _rope(
    heads: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    SIZE: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    """`heads` is in float32, and padded with zeros. `angles` are those of their position."""
    PADDED: tl.constexpr = heads.shape[1]
    if weight is not None:
        elements = tl.arange(0, PADDED)[None, :]
        heads *= tl.rsqrt(tl.sum(heads * heads, 1) / SIZE + eps)[:, None]
        heads *= tl.load(weight + elements, elements < SIZE, 0.0).to(tl.float32)
    pairs = tl.arange(0, PADDED // 2)[None, :] - (SIZE - ROTARY_DIM) // 2
    rotates = (pairs >= 0) & (pairs < ROTARY_DIM // 2)
    cos = tl.load(angles + pairs, rotates, 1.0)
    sin = tl.load(angles + ROTARY_DIM // 2 + pairs, rotates, 0.0) * SIGN
    first, second = heads.reshape(heads.shape[0], PADDED // 2, 2).split()
    return tl.interleave(first * cos - second * sin, second * cos + first * sin)


@triton.jit
def rope_kernel(
    x: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SIGN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and block of heads."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    elements = tl.arange(0, PADDED)[None, :]
    inside = (heads < HEADS) & (elements < SIZE)
    x += token * TOKEN_STRIDE + heads * HEAD_STRIDE + elements
    angles += tl.load(positions + token) * ROTARY_DIM
    pdl_wait(USE_PDL)
    tl.store(x, _rope(tl.load(x, inside, 0.0).to(tl.float32), weight, eps, angles, ROTARY_DIM, SIZE, SIGN), inside)


@triton.jit
def store_kernel(
    x: tl.tensor,
    cache: tl.tuple,
    cache_scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token."""
    token = tl.program_id(0).to(tl.int64)
    values, table, table_stride = cache
    elements = tl.arange(0, PADDED)
    entry = find_entries(table + tl.load(slots + token) * table_stride, tl.load(positions + token), True, PAGE, 1)
    pdl_wait(USE_PDL)
    row = tl.load(x + token * TOKEN_STRIDE + elements, elements < SIZE)
    store_rounded(values + entry * SIZE + elements, divide_by_scale(row, cache_scales, 1), elements < SIZE)


@triton.jit
def recall_kernel(
    output: tl.tensor,
    cache: tl.tuple,
    slots: tl.tensor,
    positions: tl.tensor,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token."""
    token = tl.program_id(0).to(tl.int64)
    values, table, table_stride = cache
    elements = tl.arange(0, PADDED)
    pdl_wait(USE_PDL)
    position = tl.maximum(tl.load(positions + token) - 1, 0)
    entry = find_entries(table + tl.load(slots + token) * table_stride, position, True, PAGE, 1)
    row = tl.load(values + entry * SIZE + elements, elements < SIZE)
    tl.store(output + token * SIZE + elements, row, elements < SIZE)


@triton.jit
def compress_kernel(
    recent: tl.tuple,
    compressed: tl.tuple,
    cache_scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token. A token's state is WIDTH values, and as many gates."""
    SPAN: tl.constexpr = WIDTH // SIZE * STRIDE
    slot = tl.load(slots + tl.program_id(0))
    end = tl.load(positions + tl.program_id(0)).to(tl.int32) + 1
    pdl_wait(USE_PDL)
    if end % STRIDE != 0:
        return
    elements = tl.arange(0, PADDED)[None, :]
    best = tl.full([1, PADDED], LOWEST, tl.float32)
    total = tl.zeros([1, PADDED], tl.float32)
    pooled = tl.zeros([1, PADDED], tl.float32)
    for first in range(0, SPAN, BLOCK_ROWS):
        offsets = first + tl.arange(0, BLOCK_ROWS)[:, None]
        real = (offsets < SPAN) & (end - SPAN + offsets >= 0)
        inside = real & (elements < SIZE)
        columns = offsets // STRIDE * SIZE + elements
        entries = find_entries(recent[1] + slot * recent[2], end - SPAN + offsets, real, PAGE, 1)
        states = recent[0] + entries * 2 * WIDTH + columns
        gates = tl.load(states + WIDTH, inside, 0.0) + tl.load(bias + offsets % STRIDE * WIDTH + columns, inside, 0.0)
        gates = tl.where(real, gates, float("-inf"))
        peak = tl.maximum(best, tl.max(gates, 0, keep_dims=True))
        decay = tl.exp(best - peak)
        weights = tl.exp(gates - peak)
        total = total * decay + tl.sum(weights, 0, keep_dims=True)
        pooled = pooled * decay + tl.sum(weights * tl.load(states, inside, 0.0), 0, keep_dims=True)
        best = peak
    rotated = _rope(pooled / total, weight, eps, angles + (end - STRIDE).to(tl.int64) * ROTARY_DIM, ROTARY_DIM, SIZE, 1)
    entry = find_entries(compressed[1] + slot * compressed[2], end // STRIDE - 1, True, PAGE, STRIDE)
    store_rounded(compressed[0] + entry * SIZE + elements, divide_by_scale(rotated, cache_scales, 1), elements < SIZE)
