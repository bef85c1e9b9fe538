"""The online softmax that all attention kernels share. Its state is a maximum, a sum and a weighted sum, in base 2.

Keys are folded in blocks at absolute positions. A block that a query cannot see leaves its state as it is, bit for bit,
and so does storing the state and resuming from it.
"""

import triton
import triton.language as tl

from headrace.ops.cuda.attention.layout import first_visible, locate_heads
from headrace.ops.cuda.fp8 import from_float8
from headrace.ops.cuda.norm_activation import hyperbolic_tangent

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # a finite start for the maximum, so that a fully masked block makes no NaN


@triton.jit
def start_softmax(QUERIES: tl.constexpr, HEAD: tl.constexpr) -> tl.tuple:
    return (
        tl.full([QUERIES], LOWEST, tl.float32),
        tl.zeros([QUERIES], tl.float32),
        tl.zeros([QUERIES, HEAD], tl.float32),
    )


@triton.jit
def with_key_scale(scale: tl.tensor, cache_scales: tl.tensor, kv_head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """An FP8 cache's scale of keys joins that of the scores, and `finish_softmax` applies that of values."""
    if cache_scales is not None:
        scale *= tl.load(cache_scales + kv_head % HEADS.stored * 2)
    return scale


@triton.jit
def finish_softmax(
    state: tl.tuple,
    output: tl.tensor,
    sinks: tl.tensor,
    cache_scales: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    best, total, weighted = state
    if cache_scales is not None:
        weighted *= tl.load(cache_scales + heads // HEADS.group % HEADS.stored * 2 + 1)[:, None]
    if sinks is not None:
        total += tl.exp2(tl.fma(tl.load(sinks + heads % (HEADS.kv * HEADS.group)), LOG2_E, -best))
    offsets, inside = locate_heads(heads, real, HEADS.value_size, weighted.shape[1])
    tl.store(output + offsets, weighted / tl.maximum(total, 1e-30)[:, None], inside)


@triton.jit
def store_softmax(state: tl.tuple, partials: tl.tuple, offsets: tl.tensor, real: tl.tensor) -> None:
    best, total, weighted = state
    sums, vectors = partials
    tl.store(sums + offsets * 2, best, real)
    tl.store(sums + offsets * 2 + 1, total, real)
    tl.store(vectors + offsets[:, None] * weighted.shape[1] + tl.arange(0, weighted.shape[1]), weighted, real[:, None])


@triton.jit
def merge_softmax(state: tl.tuple, partials: tl.tuple, offsets: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Folds in what `store_softmax` left."""
    HEAD: tl.constexpr = state[2].shape[1]
    sums, vectors = partials
    other_best = tl.load(sums + offsets * 2, real, LOWEST)
    other_total = tl.load(sums + offsets * 2 + 1, real, 0.0)
    other = tl.load(vectors + offsets[:, None] * HEAD + tl.arange(0, HEAD), real[:, None], 0.0)
    return join_softmax(state, (other_best, other_total, other))


@triton.jit
def join_softmax(state: tl.tuple, other_state: tl.tuple) -> tl.tuple:
    best, total, weighted = state
    other_best, other_total, other = other_state
    new_best = tl.maximum(best, other_best)
    own_share = tl.exp2(best - new_best)
    other_share = tl.exp2(other_best - new_best)
    weighted = weighted * own_share[:, None] + other * other_share[:, None]
    return new_best, total * own_share + other_total * other_share, weighted


@triton.jit
def load_block(
    pool: tl.tensor, entries: tl.tuple, reachable: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """Entries are the sum of two parts, so that only the first needs 64 bits."""
    elements = tl.arange(0, PADDED)[None, :]
    source = pool + (entries[0] * SIZE + (entries[1] * SIZE + elements))
    if reachable is not None:
        block = tl.load(source, (elements < SIZE) & reachable[:, None], 0)
    elif SIZE < PADDED:
        block = tl.load(source, elements < SIZE, 0)
    else:
        block = tl.load(source)
    if pool.dtype.element_ty == tl.uint8:
        block = from_float8(block)
    return block


@triton.jit
def fold_block(
    state: tl.tuple,
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    entries: tl.tuple,
    reachable: tl.tensor,
    visible: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tuple:
    best, total, weighted = state
    key = load_block(keys, entries, reachable, HEADS.key_size, HEADS.padded_key).to(queries[0].dtype)
    value = load_block(values, entries, reachable, HEADS.value_size, weighted.shape[1]).to(key.dtype)
    scores = tl.dot(queries[0], tl.trans(key), input_precision="ieee")
    if HEADS.latent:
        scores = tl.dot(queries[1], tl.trans(value), scores, input_precision="ieee")
    if HEADS.cap > 0:  # `scale` comes later
        scores = hyperbolic_tangent(scores * (scale / (HEADS.cap * LOG2_E))) * (HEADS.cap * LOG2_E / scale)
    if HEADS.sharpens_after:
        scores *= queries[3]
    if HEADS.sloped:  # a softmax cannot tell this from the distance
        scores = tl.fma(queries[2] * (LOG2_E / scale), positions[None, :].to(tl.float32), scores)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    # The FMAs are explicit, or the compiler might fuse one in this loop and not in another.
    new_best = tl.maximum(best, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_best[:, None]))
    decay = tl.exp2(best - new_best)
    total = tl.fma(total, decay, tl.sum(weights, 1))
    return new_best, total, tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")


@triton.jit
def fold_keys(
    state: tl.tuple,
    queries: tl.tuple,
    reach: tl.tuple,
    cache: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Folds in the keys from `start` to `end`. `scale` includes the change to base 2.

    `reach` is the queries' positions, the first key that may be read, the end of those, and how far each query sees
    beyond its position. Without it, every query sees every key.
    """
    keys, values, pages, kv_head = cache
    PAGE: tl.constexpr = HEADS.page_size
    if HEADS.stored < HEADS.kv:
        kv_head %= HEADS.stored
    for block in range(start, end, BLOCK_KEYS):
        positions = block + tl.arange(0, BLOCK_KEYS)
        reachable = None
        if reach is not None:
            reachable = (positions >= reach[1]) & (positions < reach[2])
        if PAGE % BLOCK_KEYS == 0:
            first = (tl.load(pages + block // PAGE) * HEADS.stored + kv_head) * PAGE + block % PAGE
            entries = (first.to(tl.int64), tl.arange(0, BLOCK_KEYS)[:, None])
        else:
            if reach is not None:
                page = tl.load(pages + positions // PAGE, reachable, 0)
            else:
                page = tl.load(pages + positions // PAGE)
            entries = (((page * HEADS.stored + kv_head) * PAGE + positions % PAGE).to(tl.int64)[:, None], 0)
        visible = None
        if reach is not None:
            visible = (reach[0] + reach[3])[:, None] - positions[None, :] >= 0
            if HEADS.window:
                visible = visible & (positions[None, :] >= first_visible(reach[0], HEADS)[:, None])
        state = fold_block(state, queries, keys, values, entries, reachable, visible, positions, scale, HEADS)
    return state
