"""The ops of compressed KV (DeepSeek-V4), whose heads are keys and values at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.interface import CustomOps
from headrace.ops.reference.attention import read, write
from headrace.ops.reference.ops import rms_norm
from headrace.ops.types import Batch, Norm, PagedCache, RopeCache


class Compression(NamedTuple):
    """Compressed KV: one entry for each run of `stride` tokens. It pools that run, or the run before it as well.

    A token has a series of values for each such entry, the later entry's first, and then as many gates. Each element
    is weighted by a softmax of its gates. The sum is normed, and gets the RoPE of the run's start.
    """

    bias: Tensor  # [stride, series * size] float32, for the gates
    norm: Norm
    rope_cache: RopeCache


class CompressedKVOps(CustomOps):
    def rope(
        self, heads: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch, backwards: bool = False
    ) -> None:
        """Norms [T, heads, size] in place, and applies interleaved RoPE to the last elements of each head."""
        normed = rms_norm(heads, norm.weight, norm.eps) if norm else heads
        heads.copy_(_rotate(normed, rope_cache, batch.positions, backwards))

    def compress(self, recent: PagedCache, compressed: PagedCache, compression: Compression, batch: Batch) -> None:
        """Each token that ends a run writes that run's entry. Both caches are value-only."""
        (stride, width), size, norm = compression.bias.shape, compressed.layout.latent, compression.norm
        series = width // size
        ends = (batch.positions + 1) % stride == 0
        slots, last = batch.slots[: len(ends)][ends], batch.positions[ends]
        positions = last[:, None] + torch.arange(1 - series * stride, 1, device=last.device)
        states = read(recent.values, recent, slots[:, None], positions.clamp(min=0))
        # Each run gives the series of its own number: [entries, token, size, run]
        values, gates = states.view(len(last), series, stride, 2, series, size).diagonal(dim1=1, dim2=4).unbind(2)
        gates = gates + compression.bias.view(stride, series, size).mT
        values, gates = (each.permute(0, 3, 1, 2).flatten(1, 2) for each in (values, gates))
        pooled = (values * gates.masked_fill(positions[..., None] < 0, -math.inf).softmax(1)).sum(1, keepdim=True)
        normed = pooled * torch.rsqrt(pooled.square().mean(2, keepdim=True) + norm.eps) * norm.weight.float()
        write(compressed.values, compressed, slots, last, _rotate(normed, compression.rope_cache, last + 1 - stride))


def _rotate(heads: Tensor, rope_cache: RopeCache, positions: Tensor, backwards: bool = False) -> Tensor:
    """[T, heads, size], in float32."""
    cos, sin = rope_cache.angles[positions, None].chunk(2, dim=2)
    sin = -sin if backwards else sin
    nope_size = heads.shape[2] - rope_cache.angles.shape[1]
    first, second = heads[..., nope_size::2].float(), heads[..., nope_size + 1 :: 2].float()
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=3)
    return torch.cat([heads[..., :nope_size].float(), rotated.flatten(2)], dim=2)
