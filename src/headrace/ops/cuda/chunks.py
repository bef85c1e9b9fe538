"""The part of the gated delta rule that needs no state, for all chunks of tokens at once.

Chunks lie at absolute positions, and a row is run from the start of its first page. What a chunk gives for a token
depends on no later one, so the bits are the same wherever rows are cut.

With G the summed logarithms of a chunk's decays, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state before it,
token i adds the outer product of its key and U[i] to the state, where

    U = W (V - exp(G) K S)    and    W = (I + strengths * strictly_lower(K Kᵀ * D))⁻¹ diag(strengths).

The outputs are exp(G) Q S + (Q Kᵀ * D) U.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from headrace.contract import cache
from headrace.ops import delta
from headrace.ops.cuda.chain import await_inputs
from headrace.ops.cuda.layout import SEARCH_BLOCK

CHUNK = tl.constexpr(cache.RECURRENT_CHUNK)
HALVINGS = tl.constexpr(cache.RECURRENT_CHUNK.bit_length() - 1)
NULL_PAGE = tl.constexpr(cache.NULL_PAGE)
LENGTH_EPS = tl.constexpr(delta.LENGTH_EPS)


class Sizes(NamedTuple):
    """A layer's constants."""

    key_heads: int
    group: int  # value heads for each key head
    key_size: int
    padded_key: int
    value_size: int
    padded_value: int
    taps: int
    page: int


@triton.jit
def first_chunk(rows: tl.tensor, firsts: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """The place of a row's chunks in scratch memory. Each row has room for the most that its tokens could span."""
    return firsts // CHUNK + rows * (SIZES.page // CHUNK + 1)


@triton.jit
def tile_of(pool: tl.tensor, number: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """In scratch memory, which is tiles of [CHUNK, WIDTH]."""
    return pool + number.to(tl.int64) * (CHUNK * WIDTH) + (tl.arange(0, CHUNK)[:, None] * WIDTH + tl.arange(0, WIDTH))


@triton.jit
def _find_row(starts: tl.tensor, rows: tl.tensor, chunk: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    row = 0
    for first in range(1, rows, SEARCH_BLOCK):
        later = first + tl.arange(0, SEARCH_BLOCK)
        begun = first_chunk(later, tl.load(starts + later, later < rows, 0), SIZES) <= chunk
        row += tl.sum((begun & (later < rows)).to(tl.int32))
    return row


@triton.jit
def _entries(row: tl.tuple, positions: tl.tensor, wanted: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The tokens' entries in the cache, and which of them have a page."""
    pages, key_head = row[:2]
    page = tl.load(pages + positions // SIZES.page, wanted, NULL_PAGE).to(tl.int64)
    return (page * SIZES.key_heads + key_head) * SIZES.page + positions % SIZES.page, page != NULL_PAGE


@triton.jit
def _locate(source: tl.tuple, row: tl.tuple, positions: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Where the tokens' inputs or gates begin, in the batch or else in the cache, and which tokens exist."""
    fresh, token_stride, head_stride, kept, width = source
    _, key_head, start, end, shift = row
    entries, _ = _entries(row, positions, (positions >= 0) & (positions < start), SIZES)
    fresh += (positions + shift).to(tl.int64) * token_stride + key_head * head_stride
    return tl.where(positions >= start, fresh, kept + entries * width), (positions >= 0) & (positions < end)


@triton.jit
def _convolve(
    source: tl.tuple,
    taps: tl.tensor,
    row: tl.tuple,
    positions: tl.tensor,
    keeping: tl.tuple,
    first: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Of SIZE inputs from `first` on, which it also caches. Tokens past the row's end give zeros."""
    TAPS: tl.constexpr = SIZES.taps
    WIDTH: tl.constexpr = 2 * SIZES.key_size + SIZES.group * SIZES.value_size
    inside = tl.arange(0, PADDED)[None, :] < SIZE
    columns = first + tl.arange(0, PADDED)[None, :]
    mixed = tl.zeros([CHUNK, PADDED], tl.float32)
    for tap in tl.static_range(TAPS):
        places, exist = _locate(source, row, positions + (tap + 1 - TAPS), SIZES)
        inputs = tl.load(places[:, None] + columns, exist[:, None] & inside, 0.0)
        weights = tl.load(taps + (tap * SIZES.key_heads + row[1]) * WIDTH + columns, inside, 0.0)
        mixed += inputs.to(tl.float32) * weights
    tl.store(source[3] + keeping[0][:, None] * WIDTH + columns, inputs, keeping[1][:, None] & inside)
    return tl.where(exist[:, None], mixed * tl.sigmoid(mixed), 0.0)


@triton.jit
def _gate(
    source: tl.tuple, row: tl.tuple, positions: tl.tensor, keeping: tl.tuple, index: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """One of the tokens' gates, which it also caches."""
    places, exist = _locate(source, row, positions, SIZES)
    gates = tl.load(places + index, exist, 0.0)
    tl.store(source[3] + keeping[0] * (2 * SIZES.group) + index, gates, keeping[1])
    return gates.to(tl.float32)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + LENGTH_EPS)[:, None]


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


@triton.jit(do_not_specialize=["rows"])
def prepare_chunks_kernel(
    scratch: tl.tuple,
    inputs: tl.tuple,
    gates: tl.tuple,
    rule: tl.tuple,
    table: tl.tensor,
    table_stride: tl.tensor,
    batch: tl.tuple,
    rows: tl.tensor,
    SIZES: tl.constexpr,
    PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each key head and place for a chunk."""
    all_queries, all_keys, all_values, all_mixers, all_scores, all_sums = scratch
    taps, log_rates, bias = rule
    slots, all_positions, starts = batch
    chunk = tl.program_id(0) // SIZES.key_heads
    key_head = tl.program_id(0) % SIZES.key_heads
    number = _find_row(starts, rows, chunk, SIZES)
    first = tl.load(starts + number).to(tl.int32)
    count = tl.load(starts + number + 1).to(tl.int32) - first
    start = tl.load(all_positions + first, count > 0, 0).to(tl.int32)
    pages = table + tl.load(slots + first, count > 0, 0) * table_stride
    begin = start - start % SIZES.page + (chunk - first_chunk(number, first, SIZES)) * CHUNK
    await_inputs(CHAINED)
    if begin >= start + count:
        return
    row = (pages, key_head, start, start + count, first - start)
    positions = begin + tl.arange(0, CHUNK)
    keeping = _entries(row, positions, (positions >= start) & (positions < start + count), SIZES)

    queries = _convolve(inputs, taps, row, positions, keeping, 0, SIZES.key_size, SIZES.padded_key, SIZES)
    keys = _convolve(inputs, taps, row, positions, keeping, SIZES.key_size, SIZES.key_size, SIZES.padded_key, SIZES)
    queries = _unit(queries).to(all_keys.dtype.element_ty)
    keys = _unit(keys).to(all_keys.dtype.element_ty)
    tl.store(tile_of(all_queries, tl.program_id(0), SIZES.padded_key), queries)
    tl.store(tile_of(all_keys, tl.program_id(0), SIZES.padded_key), keys)
    scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
    causal = positions[:, None] >= positions[None, :]

    for member in range(SIZES.group):
        head = key_head * SIZES.group + member
        tile = tl.program_id(0) * SIZES.group + member
        offset = 2 * SIZES.key_size + member * SIZES.value_size
        values = _convolve(inputs, taps, row, positions, keeping, offset, SIZES.value_size, SIZES.padded_value, SIZES)
        tl.store(tile_of(all_values, tile, SIZES.padded_value), values)
        strengths = tl.sigmoid(_gate(gates, row, positions, keeping, member, SIZES))
        steps = _softplus(_gate(gates, row, positions, keeping, SIZES.group + member, SIZES) + tl.load(bias + head))
        sums = tl.cumsum(steps, 0) * -tl.exp(tl.load(log_rates + head))
        decays = tl.exp(tl.where(causal, sums[:, None] - sums[None, :], float("-inf")))
        mixer = _invert(strengths[:, None] * overlaps * decays, PRECISION) * strengths[None, :]
        tl.store(tile_of(all_mixers, tile, CHUNK), mixer)
        tl.store(tile_of(all_scores, tile, CHUNK), scores * decays)
        tl.store(all_sums + tile * CHUNK + tl.arange(0, CHUNK), sums)
