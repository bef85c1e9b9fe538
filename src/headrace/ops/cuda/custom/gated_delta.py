"""Gated DeltaNet in chunked form: all chunks are prepared in parallel, and then each state scans its row's chunks.

Every batch takes these kernels, with the same tiles, so they are always batch-invariant.
"""

from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.custom.gated_delta_chunk import (
    CHUNK,
    KEYS,
    NULL_PAGE,
    QUERIES,
    VALUES,
    GatedDeltaSizes,
    convolve_kernel,
    first_chunk,
    open_row,
    solve_kernel,
    tile_of,
)
from headrace.ops.cuda.gpu import SMALLEST_DOT, next_power_of_two
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.custom.gated_delta import DeltaRule, GatedDeltaOps
from headrace.ops.types import Batch, PagedCache

if TYPE_CHECKING:
    from headrace.ops.cuda.ops import CudaOps

BLOCK_V_BYTES = 128  # of a token's values, in a program's part of a state
SCAN_STAGES = 3


class CudaGatedDeltaOps(GatedDeltaOps):
    ops: "CudaOps"

    def gated_delta_rule(
        self, inputs: Tensor, gates: Tensor, rule: DeltaRule, cache: PagedCache, batch: Batch
    ) -> Tensor:
        gpu = self.ops.gpu
        (tokens, key_heads, _), heads, rows, chunk = inputs.shape, len(rule.bias), len(batch.starts) - 1, CHUNK.value
        padded = next_power_of_two(max(SMALLEST_DOT, rule.key_size, rule.value_size))
        sizes = GatedDeltaSizes(
            key_heads,
            heads // key_heads,
            rule.key_size,
            rule.value_size,
            padded,
            len(rule.conv_weight),
            cache.page_size,
        )
        spare = cache.page_size // chunk + (batch.widest > 1)
        chunks = tokens // chunk + rows * spare
        parts = 2 * key_heads + heads
        block_v = min(BLOCK_V_BYTES // inputs.itemsize, padded)
        scratch = (
            inputs.new_empty(chunks, parts, chunk, padded),
            *(inputs.new_empty(chunks, heads, chunk, chunk) for _ in range(2)),
            inputs.new_empty(chunks, heads, chunk, dtype=torch.float32),
        )
        output = inputs.new_empty(tokens, heads * rule.value_size)
        paging = (batch.slots, batch.positions, batch.starts, cache.table, cache.table.stride(0))
        convolve_kernel[(chunks * parts,)](
            scratch[0],
            _source(inputs, cache.values),
            rule.conv_weight,
            paging,
            rows,
            spare,
            sizes,
            num_stages=1,
            **gpu.pdl,
        )
        solve_kernel[(chunks * heads,)](
            scratch, _source(gates, cache.keys), rule.log_rates, rule.bias, paging, rows, spare, sizes,
            "ieee" if inputs.dtype == torch.float32 else "tf32", num_warps=1, num_stages=1, **gpu.pdl,
        )  # fmt: skip
        scan_kernel[(rows * heads * (padded // block_v),)](
            output, scratch, cache.states, paging, spare, sizes, block_v, SCAN_STAGES, **gpu.pdl
        )
        return output


def _source(fresh: Tensor, kept: Tensor) -> tuple[Any, ...]:
    return fresh, *map(tl.constexpr, fresh.stride()[:2]), kept, tl.constexpr(kept.shape[3])


@triton.jit
def _pass_chunk(
    state: tl.tensor, scratch: tl.tuple, tile: tl.tensor, elements: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """The state after a chunk, and its outputs. Both are transposed, to make each dot the next's left operand."""
    parts, mixers, all_scores, all_sums = scratch
    tokens = tl.arange(0, CHUNK)[None, :]
    first = tile // SIZES.group * (VALUES + SIZES.group)
    queries = tl.load(tile_of(parts, first + QUERIES, SIZES.padded))
    keys = tl.load(tile_of(parts, first + KEYS, SIZES.padded))
    values = parts + (first + VALUES + tile % SIZES.group).to(tl.int64) * (CHUNK * SIZES.padded)
    values = tl.load(values + (tokens * SIZES.padded + elements))
    mixer = tl.trans(tl.load(tile_of(mixers, tile, CHUNK)))
    scores = tl.trans(tl.load(tile_of(all_scores, tile, CHUNK)))
    sums = tl.load(all_sums + tile * CHUNK + tokens)
    total = tl.load(all_sums + tile * CHUNK + CHUNK - 1)

    rounded = state.to(keys.dtype)
    decays = tl.exp(sums)
    # The values go straight into a dot, since only such loads are pipelined.
    changes = tl.dot(values, mixer, input_precision="ieee")
    recalled = tl.dot(rounded, tl.trans(keys), input_precision="ieee") * -decays
    outputs = tl.dot(rounded, tl.trans(queries), input_precision="ieee") * decays
    changes = tl.dot(recalled.to(keys.dtype), mixer, changes, input_precision="ieee")
    outputs = tl.dot(changes.to(keys.dtype), scores, outputs, input_precision="ieee")
    lasting = (changes * tl.exp(total - sums)).to(keys.dtype)
    return tl.dot(lasting, keys, state * tl.exp(total), input_precision="ieee"), outputs * SIZES.key_size**-0.5


@triton.jit(do_not_specialize=["spare"])
def scan_kernel(
    output: tl.tensor,
    scratch: tl.tuple,
    states: tl.tensor,
    batch: tl.tuple,
    spare: tl.tensor,
    SIZES: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each row, value head and BLOCK_V values. A page's states are [heads, value size, key size]."""
    HEADS: tl.constexpr = SIZES.key_heads * SIZES.group
    V_BLOCKS: tl.constexpr = SIZES.padded // BLOCK_V
    PAGE_ELEMENTS: tl.constexpr = HEADS * SIZES.value_size * SIZES.key_size
    row = tl.program_id(0) // (HEADS * V_BLOCKS)
    head = tl.program_id(0) // V_BLOCKS % HEADS
    first, start, end, pages = open_row(batch, row)
    boundary = start - start % SIZES.page

    elements = tl.program_id(0) % V_BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    across = tl.arange(0, SIZES.padded)[None, :]
    inside = (elements < SIZES.value_size) & (across < SIZES.key_size)
    states += head * SIZES.value_size * SIZES.key_size
    offsets = elements * SIZES.key_size + across
    before = tl.load(pages + boundary // SIZES.page - 1, boundary > 0, NULL_PAGE).to(tl.int64)
    state = tl.load(states + before * PAGE_ELEMENTS + offsets, inside & (boundary > 0), 0.0)
    chunk = first_chunk(row, first, spare) - boundary // CHUNK
    pdl_wait(USE_PDL)
    for index in tl.range(boundary // CHUNK, tl.cdiv(end, CHUNK), num_stages=STAGES):
        reached = (index + 1) * CHUNK
        page = tl.load(pages + (reached - 1) // SIZES.page, (reached <= end) & (reached % SIZES.page == 0), NULL_PAGE)
        state, outputs = _pass_chunk(state, scratch, (chunk + index) * HEADS + head, elements, SIZES)
        positions = index * CHUNK + tl.arange(0, CHUNK)[None, :]
        targets = output + ((positions + first - start).to(tl.int64) * HEADS + head) * SIZES.value_size + elements
        tl.store(targets, outputs, (positions >= start) & (positions < end) & (elements < SIZES.value_size))
        if page != NULL_PAGE:
            tl.store(states + page.to(tl.int64) * PAGE_ELEMENTS + offsets, state, inside)
