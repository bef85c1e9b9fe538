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
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each token."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(CHAINED)
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    tl.store(output + offsets, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain, inside)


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


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    pairs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """`source` and `target` point at the first halves of a block of heads."""
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= scale * tl.load(weight + pairs, pairs < HALF, 0.0).to(tl.float32)
        second *= scale * tl.load(weight + HALF + pairs, pairs < HALF, 0.0).to(tl.float32)
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)


@triton.jit
def rotate_and_store_kernel(
    queries: tl.tensor,
    qkv: tl.tensor,
    angles: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each token and block of heads: first the blocks of query heads, then those of KV heads."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    QUERY_BLOCKS: tl.constexpr = (QUERY_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    BLOCKS: tl.constexpr = QUERY_BLOCKS + (KV_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    block = tl.program_id(0) % BLOCKS
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    position = tl.load(positions + token)
    page = tl.load(table + tl.load(slots + token) * table_stride + position // PAGE_SIZE).to(tl.int64)
    cos = tl.load(angles + position * HEAD_SIZE + pairs, pairs < HALF, 0.0)
    sin = tl.load(angles + position * HEAD_SIZE + HALF + pairs, pairs < HALF, 0.0)
    row = qkv + token * (QUERY_HEADS + 2 * KV_HEADS) * HEAD_SIZE + pairs
    await_inputs(CHAINED)

    if block < QUERY_BLOCKS:
        heads = block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        inside = (heads < QUERY_HEADS) & (pairs < HALF)
        target = queries + (token * QUERY_HEADS + heads) * HEAD_SIZE + pairs
        _rotate_heads(row + heads * HEAD_SIZE, target, inside, pairs, cos, sin, query_weight, eps, HALF)
    else:
        heads = (block - QUERY_BLOCKS) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        inside = (heads < KV_HEADS) & (pairs < HALF)
        cached = ((page * KV_HEADS + heads) * PAGE_SIZE + position % PAGE_SIZE) * HEAD_SIZE + pairs
        key = row + (QUERY_HEADS + heads) * HEAD_SIZE
        value = key + KV_HEADS * HEAD_SIZE
        first = tl.load(value, inside)
        second = tl.load(value + HALF, inside)
        _rotate_heads(key, keys + cached, inside, pairs, cos, sin, key_weight, eps, HALF)
        tl.store(values + cached, first, inside)
        tl.store(values + cached + HALF, second, inside)
