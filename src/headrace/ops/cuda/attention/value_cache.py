"""Writes to and reads from a paged cache that has only values."""

from typing import Any

import triton
import triton.language as tl

from headrace.ops.cuda.attention.layout import find_entries
from headrace.ops.cuda.fp8 import as_bytes, divide_by_scale, store_rounded
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.types import PagedCache


def values_of(cache: PagedCache) -> tuple[Any, ...]:
    return as_bytes(cache.values), cache.table, cache.table.stride(0)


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
