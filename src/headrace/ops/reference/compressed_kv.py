"""Reference compressed KV (DeepSeek-V4), and the RoPE that it uses."""

import math

import torch
from torch import Tensor

from headrace.ops.reference.attention import read, write
from headrace.ops.types import Batch, Compression, PagedCache, RopeCache


def rope(heads: Tensor, rope_cache: RopeCache, positions: Tensor, backwards: bool = False) -> Tensor:
    """[T, heads, size], in float32."""
    cos, sin = rope_cache.angles[positions, None].chunk(2, dim=2)
    sin = -sin if backwards else sin
    nope_size = heads.shape[2] - rope_cache.angles.shape[1]
    first, second = heads[..., nope_size::2].float(), heads[..., nope_size + 1 :: 2].float()
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=3)
    return torch.cat([heads[..., :nope_size].float(), rotated.flatten(2)], dim=2)


def compress(recent: PagedCache, compressed: PagedCache, compression: Compression, batch: Batch) -> None:
    (stride, width), size, norm = compression.bias.shape, compressed.spec.latent, compression.norm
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
    write(compressed.values, compressed, slots, last, rope(normed, compression.rope_cache, last + 1 - stride))
