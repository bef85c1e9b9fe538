"""The part of Gated DeltaNet that needs no state, for all chunks of tokens at once.

Chunks lie at absolute positions, and a row is run from the start of its first page. What a chunk gives for a token
depends on no later one, so the bits are the same wherever rows are cut.

With G the summed logarithms of a chunk's decays, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state before it,
token i adds the outer product of its key and U[i] to the state. The chunk's mixer W and its scores A give

    U = W (V - exp(G) K S)          W = (I + betas * strictly_lower(K Kᵀ * D))⁻¹ diag(betas)
    outputs = exp(G) Q S + A U      A = Q Kᵀ * D
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headrace.contract import kv_cache
from headrace.ops.cuda.attention.layout import SEARCH_BLOCK
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.custom import gated_delta

CHUNK = tl.constexpr(kv_cache.RECURRENT_CHUNK)
HALVINGS = tl.constexpr(kv_cache.RECURRENT_CHUNK.bit_length() - 1)
NULL_PAGE = tl.constexpr(kv_cache.NULL_PAGE)
LENGTH_EPS = tl.constexpr(gated_delta.LENGTH_EPS)
# A key head's parts. Each head of its group has its own values.
QUERIES, KEYS, VALUES = (tl.constexpr(part) for part in range(3))


class GatedDeltaSizes(NamedTuple):
    """A layer's constants."""

    key_heads: int
    group: int  # value heads for each key head
    key_size: int
    value_size: int
    padded: int  # it holds either
    conv_width: int
    page: int


@triton.jit
def first_chunk(rows: tl.tensor, firsts: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """The index of a row's first chunk in scratch memory. Each row gets `spare` more, for partly filled ones."""
    return firsts // CHUNK + rows * spare


@triton.jit
def tile_of(pool: tl.tensor, number: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """In scratch memory, which is tiles of [CHUNK, WIDTH]."""
    return pool + number.to(tl.int64) * (CHUNK * WIDTH) + (tl.arange(0, CHUNK)[:, None] * WIDTH + tl.arange(0, WIDTH))


@triton.jit
def open_row(batch: tl.tuple, row: tl.tensor) -> tl.tuple:
    """Its first token, the positions where it starts and ends, and its page table."""
    slots, positions, starts, table, table_stride = batch
    first = tl.load(starts + row).to(tl.int32)
    count = tl.load(starts + row + 1).to(tl.int32) - first
    start = tl.load(positions + first, count > 0, 0).to(tl.int32)
    return first, start, start + count, table + tl.load(slots + first, count > 0, 0) * table_stride


@triton.jit
def _open_chunk(batch: tl.tuple, rows: tl.tensor, spare: tl.tensor, chunk: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Counted from the chunk's first token: where position 0 is, and where the row starts and ends.

    Then what its first token is in the batch, what it is in its page, that page, and the page of the token before.
    """
    row = 0
    for block in range(1, rows, SEARCH_BLOCK):
        later = block + tl.arange(0, SEARCH_BLOCK)
        begun = first_chunk(later, tl.load(batch[2] + later, later < rows, 0), spare) <= chunk
        row += tl.sum((begun & (later < rows)).to(tl.int32))
    first, start, end, pages = open_row(batch, row)
    begin = start - start % SIZES.page + (chunk - first_chunk(row, first, spare)) * CHUNK
    page = tl.load(pages + begin // SIZES.page, begin < end, NULL_PAGE).to(tl.int64)
    before = tl.load(pages + (begin - 1) // SIZES.page, (begin > 0) & (begin < end), NULL_PAGE).to(tl.int64)
    return -begin, start - begin, end - begin, (first + begin - start).to(tl.int64), begin % SIZES.page, page, before


@triton.jit
def _read(
    source: tl.tuple, chunk: tl.tuple, key_head: tl.tensor, tokens: tl.tensor, columns: tl.tensor, inside: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Inputs or gates, from the batch or else from the cache, and where they are to be cached, if they are."""
    fresh, token_stride, head_stride, kept, width = source
    origin, start, end, token, offset, page, before = chunk
    fresh += token * token_stride + key_head * head_stride
    own = ((page * SIZES.key_heads + key_head) * SIZES.page + offset) * width
    earlier = ((before * SIZES.key_heads + key_head) * SIZES.page + (offset + SIZES.page - 1) % SIZES.page) * width
    cached = kept + tl.where(tokens < 0, earlier + (tokens + 1) * width, own + tokens * width) + columns
    inside &= (tokens >= origin) & (tokens < end)
    is_cached, in_batch = tokens < start, fresh + tokens * token_stride + columns
    if tl.target_info.is_cuda():
        found = tl.load(tl.where(is_cached, cached, in_batch), inside, 0.0)
    else:  # AMD's compiler cannot select between pointers into two tensors
        found = tl.where(is_cached, tl.load(cached, inside & is_cached), tl.load(in_batch, inside & ~is_cached))
        found = tl.where(inside, found, 0.0).to(kept.dtype.element_ty)
    return found, cached, inside & (tokens >= start) & (page != NULL_PAGE)


@triton.jit(do_not_specialize=["rows", "spare"])
def convolve_kernel(
    parts: tl.tensor,
    inputs: tl.tuple,
    conv_weight: tl.tensor,
    batch: tl.tuple,
    rows: tl.tensor,
    spare: tl.tensor,
    SIZES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each chunk, key head and part. Tokens past the row's end give zeros."""
    CONV_WIDTH: tl.constexpr = SIZES.conv_width
    PARTS: tl.constexpr = VALUES + SIZES.group
    part = tl.program_id(0) % PARTS
    key_head = tl.program_id(0) // PARTS % SIZES.key_heads
    chunk = _open_chunk(batch, rows, spare, tl.program_id(0) // (PARTS * SIZES.key_heads), SIZES)
    pdl_wait(USE_PDL)
    if chunk[2] <= 0:
        return
    tokens = tl.arange(0, CHUNK)[:, None]
    elements = tl.arange(0, SIZES.padded)[None, :]
    # Weights are loaded for every token, or their thin tile would decide the layout of all the arithmetic.
    inside = (elements < tl.where(part < VALUES, SIZES.key_size, SIZES.value_size)) & (tokens < chunk[2])
    columns = part * SIZES.key_size + tl.maximum(part - VALUES, 0) * (SIZES.value_size - SIZES.key_size) + elements
    mixed = tl.zeros([CHUNK, elements.shape[1]], tl.float32)
    for k in tl.static_range(CONV_WIDTH):
        found, cached, keeps = _read(inputs, chunk, key_head, tokens + (k + 1 - CONV_WIDTH), columns, inside, SIZES)
        weights = tl.load(conv_weight + (k * SIZES.key_heads + key_head) * inputs[4] + columns, inside, 0.0)
        mixed += found.to(tl.float32) * weights.to(tl.float32)
    tl.store(cached, found, keeps)
    mixed *= tl.sigmoid(mixed)
    if part < VALUES:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1) + LENGTH_EPS)[:, None]
    tl.store(tile_of(parts, tl.program_id(0), SIZES.padded), mixed)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))  # 1 + small would lose its digits
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """(I + the part of `lower` below its diagonal)⁻¹, from the inverses of ever larger blocks on the diagonal."""
    down = tl.arange(0, CHUNK)[:, None]
    across = tl.arange(0, CHUNK)[None, :]
    apart = tl.where(down > across, down ^ across, 0)  # its highest bit is the size of the blocks that an entry joins
    inverse = tl.where(down == across, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, HALVINGS):
        joints = tl.dot(inverse, tl.where(apart >> level == 1, lower, 0.0), input_precision=PRECISION)
        inverse -= tl.dot(joints, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["rows", "spare"])
def solve_kernel(
    scratch: tl.tuple,
    gates: tl.tuple,
    log_rates: tl.tensor,
    bias: tl.tensor,
    batch: tl.tuple,
    rows: tl.tensor,
    spare: tl.tensor,
    SIZES: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each chunk and value head."""
    parts, mixers, all_scores, all_sums = scratch
    tile = tl.program_id(0)
    head = tile % (SIZES.key_heads * SIZES.group)
    chunk = _open_chunk(batch, rows, spare, tile // (SIZES.key_heads * SIZES.group), SIZES)
    rate = tl.exp(tl.load(log_rates + head))
    offset = tl.load(bias + head)
    pdl_wait(USE_PDL)
    if chunk[2] <= 0:
        return
    tokens = tl.arange(0, CHUNK)
    columns = head % SIZES.group + tl.arange(0, 2)[None, :] * SIZES.group
    found, cached, keeps = _read(gates, chunk, head // SIZES.group, tokens[:, None], columns, columns >= 0, SIZES)
    queries = tl.load(tile_of(parts, tile // SIZES.group * (VALUES + SIZES.group) + QUERIES, SIZES.padded))
    keys = tl.load(tile_of(parts, tile // SIZES.group * (VALUES + SIZES.group) + KEYS, SIZES.padded))
    tl.store(cached, found, keeps)

    betas, steps = found.to(tl.float32).split()
    betas = tl.sigmoid(betas)
    sums = tl.cumsum(_softplus(steps + offset), 0) * -rate
    decays = tl.exp(tl.where(tokens[:, None] >= tokens[None, :], sums[:, None] - sums[None, :], float("-inf")))
    overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * decays
    tl.store(tile_of(all_scores, tile, CHUNK), tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * decays)
    tl.store(tile_of(mixers, tile, CHUNK), _invert(betas[:, None] * overlaps, PRECISION) * betas[None, :])
    tl.store(all_sums + tile * CHUNK + tokens, sums)
