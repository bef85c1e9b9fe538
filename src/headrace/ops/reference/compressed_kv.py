import math

import torch
from torch import Tensor

from headrace.ops.reference.attention import read, write
from headrace.ops.types import Batch, Compression, PagedCache, RopeCache


def turn(heads: Tensor, rotation: RopeCache, positions: Tensor, backwards: bool = False) -> Tensor:
    """[T, heads, size], in float32."""
    cos, sin = rotation.angles[positions, None].chunk(2, dim=2)
    sin = -sin if backwards else sin
    still = heads.shape[2] - rotation.angles.shape[1]
    first, second = heads[..., still::2].float(), heads[..., still + 1 :: 2].float()
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=3)
    return torch.cat([heads[..., :still].float(), turned.flatten(2)], dim=2)


def compress(recent: PagedCache, history: PagedCache, compression: Compression, batch: Batch) -> None:
    (stride, width), size, norm = compression.bias.shape, history.spec.latent, compression.norm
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
    write(history.values, history, slots, last, turn(normed, compression.rotation, last + 1 - stride))
