"""Compressed KV (DeepSeek-V4), whose heads are keys and values at once: RoPE and compress kernels."""

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.attention.layout import find_entries
from headrace.ops.cuda.attention.softmax import LOWEST
from headrace.ops.cuda.attention.value_cache import values_of
from headrace.ops.cuda.fp8 import divide_by_scale, store_rounded
from headrace.ops.cuda.gpu import next_power_of_two
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.custom.compressed_kv import CompressedKVOps, Compression
from headrace.ops.sizes import ceil_div
from headrace.ops.types import Batch, Norm, PagedCache, RopeCache

if TYPE_CHECKING:
    from headrace.ops.cuda.ops import CudaOps

BLOCK_ROWS = tl.constexpr(8)


class CudaCompressedKVOps(CompressedKVOps):
    ops: "CudaOps"

    def rope(
        self, heads: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch, backwards: bool = False
    ) -> None:
        tokens, count, size = heads.shape
        rope_kernel[(tokens, ceil_div(count, BLOCK_ROWS.value))](
            heads, batch.positions, *rotary_of(norm, rope_cache), *heads.stride()[:2], count, size,
            next_power_of_two(size), -1 if backwards else 1, **self.ops.gpu.pdl,
        )  # fmt: skip

    def compress(self, recent: PagedCache, compressed: PagedCache, compression: Compression, batch: Batch) -> None:
        (bias, norm, rope_cache), size = compression, compressed.layout.latent
        compress_kernel[(len(batch.positions),)](
            values_of(recent), values_of(compressed), compressed.scales, batch.slots, batch.positions, bias,
            *rotary_of(norm, rope_cache), *bias.shape, compressed.page_size, size, next_power_of_two(size),
            **self.ops.gpu.pdl,
        )  # fmt: skip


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
