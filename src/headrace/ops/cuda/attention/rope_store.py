"""QK norm and RoPE, fused with the write to the KV cache, or of queries alone.

Pair i of a head is stored as the elements i and i + size / 2, wherever it came from. Scores do not depend on that.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headrace.ops.cuda.fp8 import divide_by_scale, store_rounded
from headrace.ops.cuda.pdl import pdl_wait

BLOCK_HEADS = tl.constexpr(8)


class Shapes(NamedTuple):
    query_heads: int
    kv_heads: int
    head_size: int
    value_size: int
    page_size: int
    rotary_dim: int  # elements of a head
    interleaved: bool
    own_angles: bool  # there is a row of angles for each token, and not for each position


@triton.jit
def _pair_elements(pairs: tl.tensor, SHAPES: tl.constexpr) -> tl.tuple:
    """Where each pair's two elements come from. Those without RoPE are paired too, with an angle of 0."""
    ROTARY_PAIRS: tl.constexpr = SHAPES.rotary_dim // 2
    first = 2 * pairs if SHAPES.interleaved else pairs
    second = first + (1 if SHAPES.interleaved else ROTARY_PAIRS)
    if SHAPES.rotary_dim < SHAPES.head_size:
        first = tl.where(pairs < ROTARY_PAIRS, first, ROTARY_PAIRS + pairs)
        second = tl.where(pairs < ROTARY_PAIRS, second, SHAPES.head_size // 2 + pairs)
    return first, second


@triton.jit
def _load_angles(
    angles: tl.tensor, token: tl.tensor, position: tl.tensor, pairs: tl.tensor, SHAPES: tl.constexpr
) -> tl.tuple:
    """The cosines and the sines of a token's pairs."""
    ROTARY_PAIRS: tl.constexpr = SHAPES.rotary_dim // 2
    angles += (token if SHAPES.own_angles else position) * SHAPES.rotary_dim
    cos = tl.load(angles + pairs, pairs < ROTARY_PAIRS, 1.0)
    sin = tl.load(angles + ROTARY_PAIRS + pairs, pairs < ROTARY_PAIRS, 0.0)
    return cos, sin


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    real: tl.tensor,
    pairs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    cache_scales: tl.tensor,
    scale_offsets: tl.tensor,
    SHAPES: tl.constexpr,
) -> None:
    """`source` and `target` point at a column of heads."""
    HALF: tl.constexpr = SHAPES.head_size // 2
    inside = real & (pairs < HALF)
    first_elements, second_elements = _pair_elements(pairs, SHAPES)
    first = tl.load(source + first_elements, inside, 0.0).to(tl.float32)
    second = tl.load(source + second_elements, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= scale * tl.load(weight + first_elements, pairs < HALF, 0.0).to(tl.float32)
        second *= scale * tl.load(weight + second_elements, pairs < HALF, 0.0).to(tl.float32)
    store_rounded(target + pairs, divide_by_scale(first * cos - second * sin, cache_scales, scale_offsets), inside)
    store_rounded(
        target + HALF + pairs, divide_by_scale(second * cos + first * sin, cache_scales, scale_offsets), inside
    )


@triton.jit
def rotate_and_store_kernel(
    output: tl.tensor,
    qkv: tl.tuple,
    angles: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    cache_scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    STRIDES: tl.constexpr,
    SHAPES: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and block of heads: first the blocks of query heads, then those of KV heads.

    STRIDES are from token to token and from head to head, for each of `qkv` in turn.
    """
    QUERY_BLOCKS: tl.constexpr = (SHAPES.query_heads + BLOCK_HEADS - 1) // BLOCK_HEADS
    BLOCKS: tl.constexpr = QUERY_BLOCKS + (SHAPES.kv_heads + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    block = tl.program_id(0) % BLOCKS
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    position = tl.load(positions + token)
    page = tl.load(table + tl.load(slots + token) * table_stride + position // SHAPES.page_size).to(tl.int64)
    cos, sin = _load_angles(angles, token, position, pairs, SHAPES)
    pdl_wait(USE_PDL)

    if block < QUERY_BLOCKS:
        heads = block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        source = qkv[0] + token * STRIDES[0] + heads * STRIDES[1]
        target = output + (token * SHAPES.query_heads + heads) * SHAPES.head_size
        _rotate_heads(source, target, heads < SHAPES.query_heads, pairs, cos, sin, query_weight, eps, None, 0, SHAPES)
    else:
        heads = (block - QUERY_BLOCKS) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        real = heads < SHAPES.kv_heads
        entries = (page * SHAPES.kv_heads + heads) * SHAPES.page_size + position % SHAPES.page_size
        elements = tl.arange(0, BLOCK_VALUE)[None, :]
        inside = real & (elements < SHAPES.value_size)
        value = tl.load(qkv[2] + token * STRIDES[4] + heads * STRIDES[5] + elements, inside)
        source = qkv[1] + token * STRIDES[2] + heads * STRIDES[3]
        key_target = keys + entries * SHAPES.head_size
        scale_offsets = 2 * tl.minimum(heads, SHAPES.kv_heads - 1)
        _rotate_heads(source, key_target, real, pairs, cos, sin, key_weight, eps, cache_scales, scale_offsets, SHAPES)
        value = divide_by_scale(value, cache_scales, scale_offsets + 1)
        store_rounded(values + entries * SHAPES.value_size + elements, value, inside)


@triton.jit
def rotate_queries_kernel(
    output: tl.tensor,
    queries: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    STRIDES: tl.constexpr,
    SHAPES: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token and block of heads. STRIDES are from token to token and from head to head."""
    BLOCKS: tl.constexpr = (SHAPES.query_heads + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    heads = tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    cos, sin = _load_angles(angles, token, tl.load(positions + token), pairs, SHAPES)
    pdl_wait(USE_PDL)

    source = queries + token * STRIDES[0] + heads * STRIDES[1]
    target = output + (token * SHAPES.query_heads + heads) * SHAPES.head_size
    _rotate_heads(source, target, heads < SHAPES.query_heads, pairs, cos, sin, weight, eps, None, 0, SHAPES)
