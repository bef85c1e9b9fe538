import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from headrace.ops.interface import Batch, PagedCache, Rotation

QUERY_BLOCK = 512  # bounds the attention scores that exist at once


def rotate(heads: Tensor, rotation: Rotation, positions: Tensor) -> Tensor:
    size = rotation.angles.shape[1]
    angles, heads = rotation.angles[positions, None], heads.float()
    cos, sin = angles[..., : size // 2], angles[..., size // 2 :]
    first, second = heads[..., : size // 2], heads[..., size // 2 : size]
    if rotation.interleaved:
        first, second = heads[..., 0:size:2], heads[..., 1:size:2]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, heads[..., size:]], dim=-1)


def store(keys: Tensor, values: Tensor, cache: PagedCache, batch: Batch) -> None:
    pages = cache.table[batch.slots, batch.positions // cache.page_size].long()
    for pool, new in ((cache.keys, keys), (cache.values, values)):
        limit = torch.finfo(pool.dtype).max
        pool[pages, :, batch.positions % cache.page_size] = (
            new[..., : pool.shape[3]].float().clamp(-limit, limit).to(pool.dtype)
        )


def attend(
    queries: Tensor, scale: float, cache: PagedCache, batch: Batch, sinks: Tensor | None, selected: Tensor | None
) -> Tensor:
    """`queries` is [T, heads, size]. For a latent cache, each ends in the part that meets the values."""
    output = queries.new_zeros(len(queries), queries.shape[1] * cache.spec.value_size)
    for block, slot, position in _blocks(batch):
        own = None if selected is None else selected[block]
        output[block] = _attend_block(queries[block], scale, cache, slot, position, sinks, own)
    return output


def select_keys(queries: Tensor, weights: Tensor, budget: int, cache: PagedCache, batch: Batch) -> Tensor:
    selected = torch.zeros(len(queries), budget, dtype=torch.int32, device=queries.device)
    for block, slot, position in _blocks(batch):
        positions = torch.arange(position + block.stop - block.start, device=queries.device)
        keys = _read(cache.keys, cache, slot, positions)[:, 0]
        worth = torch.einsum("qh,qhk->qk", weights[block].float(), (queries[block].float() @ keys.T).relu())
        worth.masked_fill_(positions > positions[position:, None], -math.inf)
        best = worth.argsort(dim=1, descending=True, stable=True)[:, :budget]
        selected[block, : best.shape[1]] = best.sort().values.int()
    return selected


def _blocks(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Runs of one row's tokens, each with its slot and first position."""
    slots, positions = batch.slots.tolist(), batch.positions.tolist()
    for row_start, row_end in pairwise(batch.starts.tolist()):
        for start in range(row_start, row_end, QUERY_BLOCK):
            yield slice(start, min(start + QUERY_BLOCK, row_end)), slots[start], positions[start]


def _read(pool: Tensor, cache: PagedCache, slot: int, positions: Tensor) -> Tensor:
    """[positions, KV heads, size]"""
    return pool[cache.table[slot, positions // cache.page_size].long(), :, positions % cache.page_size].float()


def _attend_block(
    queries: Tensor,
    scale: float,
    cache: PagedCache,
    slot: int,
    position: int,
    sinks: Tensor | None,
    selected: Tensor | None,
) -> Tensor:
    spec, end = cache.spec, position + len(queries)
    window = spec.window or end

    positions = torch.arange(position, end, device=queries.device)[:, None]
    first_keys = positions // window * window if spec.chunked else (positions - window + 1).clamp(min=0)
    key_positions = torch.arange(int(first_keys[0]), end, device=queries.device)
    keys, values = (_read(pool, cache, slot, key_positions) for pool in (cache.keys, cache.values))
    if spec.latent:
        keys = torch.cat([keys, values], dim=2)

    scores = torch.einsum("qhgd,khd->hgqk", queries.float().unflatten(1, (spec.heads, -1)), keys) * scale
    visible = (key_positions <= positions) & (key_positions >= first_keys)
    if selected is not None:
        visible &= torch.zeros_like(visible).scatter_(1, selected[:, :end].long(), True)
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(spec.heads, -1, 1, 1).expand(-1, -1, len(queries), 1)], dim=3)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values).flatten(1)
