"""The gated delta rule in matrix form: chunks are prepared side by side, and then each state passes through its own.

Every batch takes these two kernels, with the same tiles, so they are always batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.chain import await_inputs
from headrace.ops.cuda.chunks import CHUNK, NULL_PAGE, Sizes, first_chunk, prepare_chunks_kernel, tile_of
from headrace.ops.cuda.gpu import SMALLEST_DOT, Gpu, next_power_of_two
from headrace.ops.delta import DeltaRule
from headrace.ops.interface import Batch, PagedCache

STRIP = 64  # value elements in a program's part of a state
PREPARE_WARPS = 4
SCAN_WARPS = 4
SCAN_STAGES = 3


def recur(gpu: Gpu, inputs: Tensor, gates: Tensor, rule: DeltaRule, cache: PagedCache, batch: Batch) -> Tensor:
    (tokens, key_heads, _), heads, rows, chunk = inputs.shape, len(rule.bias), len(batch.starts) - 1, CHUNK.value
    key, value = (max(SMALLEST_DOT, next_power_of_two(size)) for size in (rule.key_size, rule.value_size))
    sizes = Sizes(
        key_heads, heads // key_heads, rule.key_size, key, rule.value_size, value, len(rule.taps), cache.page_size
    )
    chunks = tokens // chunk + rows * (cache.page_size // chunk + 1)
    widths = (key_heads * key, key_heads * key, heads * value, heads * chunk, heads * chunk)
    scratch = (
        *(inputs.new_empty(chunks * chunk, width) for width in widths),
        inputs.new_empty(chunks * chunk, heads, dtype=torch.float32),
    )
    sources = (
        (fresh, *map(tl.constexpr, fresh.stride()[:2]), kept, tl.constexpr(kept.shape[3]))
        for fresh, kept in ((inputs, cache.values), (gates, cache.keys))
    )
    paging = (cache.table, cache.table.stride(0), (batch.slots, batch.positions, batch.starts))
    precision = "ieee" if inputs.dtype == torch.float32 else "tf32"
    prepare_chunks_kernel[(chunks * key_heads,)](
        scratch, *sources, rule[:3], *paging, rows, sizes, precision, num_warps=PREPARE_WARPS, num_stages=1, **gpu.chain
    )
    output, strip = inputs.new_empty(tokens, heads * rule.value_size), min(STRIP, value)
    scan_chunks_kernel[(rows * heads * (value // strip),)](
        output, scratch, cache.states, *paging, sizes, strip, SCAN_STAGES, num_warps=SCAN_WARPS, **gpu.chain
    )
    return output


@triton.jit
def _pass_chunk(
    state: tl.tensor, scratch: tl.tuple, tile: tl.tensor, elements: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """The state after a chunk, and its outputs. Both are transposed, so that a product is the next's left side."""
    all_queries, all_keys, all_values, all_mixers, all_scores, all_sums = scratch
    tokens = tl.arange(0, CHUNK)[None, :]
    queries = tl.load(tile_of(all_queries, tile // SIZES.group, SIZES.padded_key))
    keys = tl.load(tile_of(all_keys, tile // SIZES.group, SIZES.padded_key))
    values = tl.load(all_values + (tile.to(tl.int64) * CHUNK + tokens) * SIZES.padded_value + elements)
    mixer = tl.load(tile_of(all_mixers, tile, CHUNK))
    scores = tl.load(tile_of(all_scores, tile, CHUNK))
    sums = tl.load(all_sums + tile * CHUNK + tokens)
    total = tl.load(all_sums + tile * CHUNK + CHUNK - 1)

    rounded = state.to(keys.dtype)
    recalled = tl.dot(rounded, tl.trans(keys), input_precision="ieee")
    outputs = tl.dot(rounded, tl.trans(queries), input_precision="ieee")
    decays = tl.exp(sums)
    misses = tl.fma(recalled, -decays, values.to(tl.float32))
    changes = tl.dot(misses.to(keys.dtype), tl.trans(mixer), input_precision="ieee")
    outputs = tl.dot(changes.to(keys.dtype), tl.trans(scores), outputs * decays, input_precision="ieee")
    lasting = (changes * tl.exp(total - sums)).to(keys.dtype)
    return tl.dot(lasting, keys, state * tl.exp(total), input_precision="ieee"), outputs * SIZES.key_size**-0.5


@triton.jit
def scan_chunks_kernel(
    output: tl.tensor,
    scratch: tl.tuple,
    states: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    batch: tl.tuple,
    SIZES: tl.constexpr,
    STRIP: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each row, value head and strip. A page's states are [value heads, value size, key size]."""
    HEADS: tl.constexpr = SIZES.key_heads * SIZES.group
    STRIPS: tl.constexpr = SIZES.padded_value // STRIP
    PAGE_ELEMENTS: tl.constexpr = HEADS * SIZES.value_size * SIZES.key_size
    slots, all_positions, starts = batch
    row = tl.program_id(0) // (HEADS * STRIPS)
    head = tl.program_id(0) // STRIPS % HEADS
    first = tl.load(starts + row).to(tl.int32)
    count = tl.load(starts + row + 1).to(tl.int32) - first
    start = tl.load(all_positions + first, count > 0, 0).to(tl.int32)
    pages = table + tl.load(slots + first, count > 0, 0) * table_stride
    boundary = start - start % SIZES.page
    end = start + count

    elements = tl.program_id(0) % STRIPS * STRIP + tl.arange(0, STRIP)[:, None]
    across = tl.arange(0, SIZES.padded_key)[None, :]
    inside = (elements < SIZES.value_size) & (across < SIZES.key_size)
    states += head * SIZES.value_size * SIZES.key_size
    offsets = elements * SIZES.key_size + across
    before = tl.load(pages + boundary // SIZES.page - 1, boundary > 0, NULL_PAGE).to(tl.int64)
    state = tl.load(states + before * PAGE_ELEMENTS + offsets, inside & (boundary > 0), 0.0)
    chunk = first_chunk(row, first, SIZES) - boundary // CHUNK
    await_inputs(CHAINED)
    for index in tl.range(boundary // CHUNK, tl.cdiv(end, CHUNK), num_stages=STAGES):
        reached = (index + 1) * CHUNK
        page = tl.load(pages + (reached - 1) // SIZES.page, (reached <= end) & (reached % SIZES.page == 0), NULL_PAGE)
        state, outputs = _pass_chunk(state, scratch, (chunk + index) * HEADS + head, elements, SIZES)
        positions = index * CHUNK + tl.arange(0, CHUNK)[None, :]
        targets = output + ((positions + first - start).to(tl.int64) * HEADS + head) * SIZES.value_size + elements
        tl.store(targets, outputs, (positions >= start) & (positions < end) & (elements < SIZES.value_size))
        if page != NULL_PAGE:
            tl.store(states + page.to(tl.int64) * PAGE_ELEMENTS + offsets, state, inside)
