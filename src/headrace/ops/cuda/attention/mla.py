"""MLA prefill in the expanded form, which takes under a third of the absorbed form's arithmetic.

The keys and values of long rows are expanded into a scratch cache, a few heads at a time. Rows that are short, or
that find it full, stay absorbed. The device decides which, so one graph serves any rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.contract.kv_cache_spec import PageLayout
from headrace.ops.cuda.attention.backends import wgmma_prefill
from headrace.ops.cuda.attention.call import AttentionCall
from headrace.ops.cuda.attention.layout import SEARCH_BLOCK, Heads, find_tile
from headrace.ops.cuda.fp8 import as_bytes, from_float8
from headrace.ops.cuda.gpu import Gpu
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.interface import MLA_SCRATCH_BYTES
from headrace.ops.sizes import round_up
from headrace.ops.types import Batch, Matrix, PagedCache

BLOCK_KEYS = tl.constexpr(128)  # also a page of the scratch cache
LONG_ROW = tl.constexpr(256)  # tokens; expanding a key costs as much as it saves 170 queries
SPARE_KEYS = 8192  # in the scratch cache, beside the longest row's
FEWEST_TOKENS = 512  # in a step, for three more launches to pay


class ExpandedMla:
    """For one layer in one step."""

    def __init__(self, gpu: Gpu, cache: PagedCache, batch: Batch, w_k: Matrix, w_v: Matrix) -> None:
        self._gpu, self._cache, self._batch, self._w_k, self._w_v = gpu, cache, batch, w_k, w_v
        heads, self._key_size = w_k.stacked, w_k.inputs + cache.layout.head_size
        entry_bytes = (self._key_size + w_v.outputs) * w_v.data.itemsize
        longest = cache.table.shape[1] * cache.page_size
        self._capacity = round_up(min(longest + SPARE_KEYS, MLA_SCRATCH_BYTES // entry_bytes), BLOCK_KEYS.value)
        fitting = max(1, MLA_SCRATCH_BYTES // (self._capacity * entry_bytes))
        count = max(each for each in range(1, min(fitting, heads) + 1) if heads % each == 0)
        sizes = (self._key_size, self._key_size, w_v.outputs)
        self._heads = Heads(count, 1, count, *sizes, False, BLOCK_KEYS.value, 0, False, 1, False)

    @property
    def pays(self) -> bool:
        """Only with the CUDA C++ prefill kernel, which can leave rows out."""
        layout, dtype = self._cache.layout, self._w_v.data.dtype
        is_plain = not (layout.window or layout.bidirectional or layout.skips_first)
        powers_of_two = self._w_k.inputs.bit_count() == layout.head_size.bit_count() == 1 and layout.latent % 64 == 0
        is_long = self._batch.widest >= FEWEST_TOKENS
        return is_long and is_plain and powers_of_two and wgmma_prefill.takes(self._heads, dtype, dtype)

    def choose_rows(self) -> Tensor:
        """[T]: at each row's first token, its first page in the scratch cache, or -1."""
        batch = self._batch
        self._first_pages, self._starts = torch.empty_like(batch.slots), torch.empty_like(batch.starts)
        choose_rows_kernel[(1,)](
            self._first_pages, self._starts, batch.starts, batch.positions, len(batch.order), self._capacity,
            **self._gpu.pdl,
        )  # fmt: skip
        return self._first_pages

    def attend(self, absorbed: AttentionCall, output: Tensor, queries: Tensor) -> None:
        """Overwrites the chosen rows of `output`, which `absorbed` left out. It and `queries` are [T, heads, size]."""
        cache, batch, count = self._cache, self._batch, self._heads.kv
        pages, sizes = self._capacity // BLOCK_KEYS.value, (self._key_size, self._w_v.outputs)
        keys, values = (output.new_empty(pages, count, BLOCK_KEYS.value, size) for size in sizes)
        table = torch.arange(pages, dtype=torch.int32, device=output.device)[:, None]
        scratch = PagedCache(keys, values, table, PageLayout(count, self._key_size, self._key_size), BLOCK_KEYS.value)
        own = batch._replace(slots=self._first_pages)
        call = absorbed._replace(cache=scratch, batch=own, heads=self._heads, short_queries=0)
        for first in range(0, output.shape[1], count):
            expand_kernel[(count, pages)](
                keys, values, as_bytes(cache.keys), as_bytes(cache.values), cache.scales, cache.table,
                cache.table.stride(0), self._w_k.data, self._w_v.data, first, self._starts, batch.starts, batch.slots,
                batch.positions, len(batch.order), cache.page_size, cache.layout.latent, self._w_k.inputs,
                cache.layout.head_size, self._w_v.outputs, num_warps=8, num_stages=3, **self._gpu.pdl,
            )  # fmt: skip
            wgmma_prefill.run(call._replace(output=output[:, first:], queries=(queries[:, first:],)))


@triton.jit(do_not_specialize=["rows", "capacity"])
def choose_rows_kernel(
    first_pages: tl.tensor,
    scratch_starts: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """One program. Row r gets the entries from scratch_starts[r] up to scratch_starts[r + 1]."""
    pdl_wait(USE_PDL)
    tl.store(scratch_starts, 0)
    wanted = 0
    given = 0
    for first in range(0, rows, SEARCH_BLOCK):
        row = first + tl.arange(0, SEARCH_BLOCK)
        start = tl.load(starts + row, row < rows, 0)
        count = (tl.load(starts + row + 1, row < rows, 0) - start).to(tl.int32)
        length = tl.load(positions + start, count > 0, 0).to(tl.int32) + count
        wants = tl.where(count >= LONG_ROW, tl.cdiv(length, BLOCK_KEYS) * BLOCK_KEYS, 0)
        gets = tl.where(wanted + tl.cumsum(wants, 0) <= capacity, wants, 0)
        ends = given + tl.cumsum(gets, 0)
        tl.store(scratch_starts + row + 1, ends, row < rows)
        tl.store(first_pages + start, tl.where(gets > 0, (ends - gets) // BLOCK_KEYS, -1), count > 0)
        wanted += tl.sum(wants)
        given += tl.sum(gets)


@triton.jit
def _load_entries(source: tl.tensor, real: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    entries = tl.load(source, real, 0)
    if source.dtype.element_ty == tl.uint8:
        entries = from_float8(entries)
    return entries.to(dtype)


@triton.jit(do_not_specialize=["first_head", "rows"])
def expand_kernel(
    keys: tl.tensor,  # [pages, heads of this pass, BLOCK_KEYS, NOPE + ROPE]
    values: tl.tensor,  # [pages, heads of this pass, BLOCK_KEYS, VALUE]
    rope_keys: tl.tensor,  # [cache entries, ROPE]
    latents: tl.tensor,  # [cache entries, RANK]
    cache_scales: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    w_k: tl.tensor,  # [heads, RANK, NOPE]
    w_v: tl.tensor,  # [heads, VALUE, RANK]
    first_head: tl.tensor,
    scratch_starts: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    PAGE: tl.constexpr,
    RANK: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each head and page of the scratch cache."""
    BLOCK_RANK: tl.constexpr = 64
    dtype: tl.constexpr = keys.dtype.element_ty
    page = tl.program_id(1)
    pdl_wait(USE_PDL)
    if page * BLOCK_KEYS >= tl.load(scratch_starts + rows):
        return
    row, first_key, _ = find_tile(scratch_starts, rows, page, 1, 0, BLOCK_KEYS)
    last_token = tl.load(starts + row + 1) - 1
    numbers = first_key + tl.arange(0, BLOCK_KEYS)[:, None]
    real = numbers <= tl.load(positions + last_token)
    pages = tl.load(table + tl.load(slots + last_token) * table_stride + numbers // PAGE, real, 0)
    entries = pages.to(tl.int64) * PAGE + numbers % PAGE

    head = first_head + tl.program_id(0)
    nope, rope, value = tl.arange(0, NOPE)[None, :], tl.arange(0, ROPE)[None, :], tl.arange(0, VALUE)[None, :]
    new_keys = tl.zeros([BLOCK_KEYS, NOPE], tl.float32)
    new_values = tl.zeros([BLOCK_KEYS, VALUE], tl.float32)
    for first in range(0, RANK, BLOCK_RANK):
        rank = first + tl.arange(0, BLOCK_RANK)
        latent = _load_entries(latents + entries * RANK + rank[None, :], real, dtype)
        new_keys = tl.dot(latent, tl.load(w_k + (head * RANK + rank[:, None]) * NOPE + nope), new_keys)
        new_values = tl.dot(latent, tl.load(w_v + (head * VALUE + value) * RANK + rank[:, None]), new_values)

    gain = 1.0 if cache_scales is None else tl.load(cache_scales)
    targets = (page * tl.num_programs(0) + tl.program_id(0)) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)[:, None]
    tl.store(keys + targets * (NOPE + ROPE) + nope, new_keys * gain)
    tl.store(
        keys + targets * (NOPE + ROPE) + NOPE + rope,
        _load_entries(rope_keys + entries * ROPE + rope, real, dtype) * gain,
    )
    tl.store(values + targets * VALUE + value, new_values * gain)
