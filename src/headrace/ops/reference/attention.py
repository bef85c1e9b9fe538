"""Reference paged attention, RoPE, KV cache reads and writes, and the sparse attention indexer."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from headrace.ops.types import Batch, PagedCache, RopeCache, ScoreMod

QUERY_BLOCK = 512  # bounds the attention scores that exist at once


def rotate(heads: Tensor, rope_cache: RopeCache, positions: Tensor, own_angles: Tensor | None = None) -> Tensor:
    size = rope_cache.angles.shape[1]
    if not size:
        return heads.float()
    angles, heads = (rope_cache.angles[positions] if own_angles is None else own_angles)[:, None], heads.float()
    cos, sin = angles[..., : size // 2], angles[..., size // 2 :]
    first, second = heads[..., : size // 2], heads[..., size // 2 : size]
    if rope_cache.interleaved:
        first, second = heads[..., 0:size:2], heads[..., 1:size:2]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, heads[..., size:]], dim=-1)


def write(pool: Tensor, cache: PagedCache, slots: Tensor, positions: Tensor, new: Tensor) -> None:
    """`pool` is the cache's keys or its values, and `new` is [positions, KV heads, size]."""
    limit = torch.finfo(pool.dtype).max
    pages, offsets = _locate(cache, slots, positions)
    scaled = new[..., : pool.shape[3]].float() / _scales(pool, cache)
    pool[pages, :, offsets] = scaled.clamp(-limit, limit).to(pool.dtype)


def read(pool: Tensor, cache: PagedCache, slots: Tensor | int, positions: Tensor) -> Tensor:
    """[positions, KV heads, size]"""
    pages, offsets = _locate(cache, slots, positions)
    return pool[pages, :, offsets].float() * _scales(pool, cache)


def join_queries(queries: Tensor, latent_queries: Tensor | None, cache: PagedCache) -> Tensor:
    """[T, heads, size]. For an MLA cache, each ends in the part that is scored against the values."""
    heads = queries.unflatten(1, (-1, cache.layout.head_size)) if queries.ndim == 2 else queries
    if latent_queries is None:
        return heads
    return torch.cat([heads, latent_queries.unflatten(1, (-1, cache.layout.latent))], dim=2)


def attend(
    queries: Tensor, scale: float, cache: PagedCache, compressed: PagedCache | None, batch: Batch, sinks: Tensor | None,
    selected: Tensor | None, score_mod: ScoreMod,
) -> Tensor:  # fmt: skip
    """`queries` comes from `join_queries`."""
    output = queries.new_zeros(len(queries), queries.shape[1] * cache.layout.value_size)
    for block, slot, positions in _blocks(batch, cache.layout.bidirectional):
        listed = None if selected is None else selected[block]
        lasts = positions if batch.ahead is None else positions + batch.ahead[block]
        parts = [_visible_kv(cache, slot, positions, None if compressed else listed, lasts)]
        if compressed:
            parts.append(_visible_kv(compressed, slot, positions, listed))
        keys, values, visible = (torch.cat(each) for each in zip(*parts, strict=True))
        scores = torch.einsum("qhgd,khd->hgqk", queries[block].float().unflatten(1, (cache.layout.heads, -1)), keys)
        scores = _apply_score_mod(scores * scale, positions, score_mod).masked_fill(~visible.T, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(len(scores), -1, 1, 1).expand(-1, -1, len(positions), 1)], dim=3)
        output[block] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values).flatten(1)
    return output


def select_keys(queries: Tensor, weights: Tensor, budget: int, cache: PagedCache, batch: Batch) -> Tensor:
    selected = torch.zeros(len(queries), budget, dtype=torch.int32, device=queries.device)
    for block, slot, positions in _blocks(batch):
        keys, _, visible = _visible_kv(cache, slot, positions, None)
        key_scores = torch.einsum(
            "qh,qhk->qk", weights[block].float(), (queries[block].float() @ keys[:, 0, : queries.shape[2]].T).relu()
        )
        key_scores.masked_fill_(~visible.T, -math.inf)
        best = key_scores.argsort(dim=1, descending=True, stable=True)[:, :budget]
        selected[block, : best.shape[1]] = best.sort().values.int()
    return selected


def _apply_score_mod(scores: Tensor, positions: Tensor, score_mod: ScoreMod) -> Tensor:
    """`scores` is [KV heads, group, queries, keys], and its last key is the last query's own."""
    if score_mod.cap:
        scores = score_mod.cap * torch.tanh(scores / score_mod.cap)
    if start := score_mod.sharpens_after:
        scores = scores * (positions[:, None].clamp(min=start).log() / math.log(start))
    if score_mod.slopes is None:
        return scores
    keys = positions[-1] + torch.arange(1 - scores.shape[3], 1, device=scores.device)
    return scores - score_mod.slopes.view(len(scores), -1, 1, 1) * (positions[:, None] - keys)


def _blocks(batch: Batch, bidirectional: bool = False) -> Iterator[tuple[slice, int, Tensor]]:
    """Runs of one row's tokens, each with its slot, and the last position that each token sees."""
    slots = batch.slots.tolist()
    for row_start, row_end in pairwise(batch.starts.tolist()):
        for start in range(row_start, row_end, QUERY_BLOCK):
            block = slice(start, min(start + QUERY_BLOCK, row_end))
            own = batch.positions[block]
            yield block, slots[start], batch.positions[row_end - 1].expand_as(own) if bidirectional else own


def _scales(pool: Tensor, cache: PagedCache) -> Tensor | float:
    if cache.scales is None:
        return 1.0
    return cache.scales[:, :1] if pool is cache.keys else cache.scales[:, 1:]


def _locate(cache: PagedCache, slots: Tensor | int, positions: Tensor) -> tuple[Tensor, Tensor]:
    return cache.table[slots, positions // cache.page_size].long(), positions % cache.page_size // cache.layout.stride


def _visible_kv(
    cache: PagedCache, slot: int, positions: Tensor, listed: Tensor | None, lasts: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values that any of the positions sees, up to itself or `lasts`, and [keys, positions]: who does."""
    lasts = positions if lasts is None else lasts
    layout, end = cache.layout, int(lasts[-1]) + 1
    window = layout.window or end
    firsts = positions // window * window if layout.chunked else (positions - window + 1).clamp(min=0)
    if layout.skips_first:
        firsts = positions.clamp(max=1)
    numbers = torch.arange(int(firsts[0]) // layout.stride, end // layout.stride, device=positions.device)
    entry_positions = (numbers + 1) * layout.stride - 1
    keys, values = (read(pool, cache, slot, entry_positions) for pool in (cache.keys, cache.values))
    visible = (entry_positions[:, None] <= lasts) & (entry_positions[:, None] >= firsts)
    if listed is not None:
        visible &= torch.zeros_like(visible).scatter_(0, listed.T[: len(numbers)].long(), True)
    return torch.cat([keys, values], dim=2) if layout.values_in_keys else keys, values, visible
