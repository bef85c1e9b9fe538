"""Index arithmetic that the attention kernels share.

A program takes one KV head and a tile of the queries that share it. A run of n tokens has n * group such queries,
numbered token by token.
"""

from typing import NamedTuple

import triton
import triton.language as tl

SEARCH_BLOCK = tl.constexpr(128)


class Heads(NamedTuple):
    """A layer's constants."""

    kv: int
    group: int  # query heads for each KV head
    stored: int  # KV heads in the cache; MLA's one counts as several, so that its group stays small
    key_size: int
    padded_key: int
    value_size: int
    latent: bool
    page_size: int
    window: int  # 0 for none
    chunked: bool
    stride: int
    bidirectional: bool
    skips_first: bool = False
    cap: float = 0.0
    sloped: bool = False
    sharpens_after: int = 0


@triton.jit
def first_visible(positions: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """The first key that each position sees, in a layer with a window."""
    first = positions // HEADS.window * HEADS.window if HEADS.chunked else tl.maximum(positions - HEADS.window + 1, 0)
    return tl.minimum(positions, 1) if HEADS.skips_first else first


@triton.jit
def find_entries(
    pages: tl.tensor, numbers: tl.tensor, real: tl.tensor, PAGE: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """Entry indices in a cache of one head. An entry lies in the page of its last token."""
    positions = (numbers + 1) * STRIDE - 1
    page = tl.load(pages + positions // PAGE, real, 0).to(tl.int64)
    return page * ((PAGE + STRIDE - 1) // STRIDE) + positions % PAGE // STRIDE


@triton.jit
def query_heads(tokens: tl.tensor, indices: tl.tensor, kv_head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """The queries' indices among all of the batch's [T * query heads]."""
    return (tokens * HEADS.kv + kv_head) * HEADS.group + indices % HEADS.group


@triton.jit
def locate_heads(heads: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """The offsets, [queries, PADDED], of a tile in an input or the output, and which of them exist."""
    elements = tl.arange(0, PADDED)[None, :]
    return heads[:, None] * SIZE + elements, real[:, None] & (elements < SIZE)


@triton.jit
def load_queries(
    queries: tl.tuple, heads: tl.tensor, real: tl.tensor, HEADS: tl.constexpr, HEAD: tl.constexpr
) -> tl.tuple:
    """The query tile for the keys, the one for MLA's latent values, the ALiBi slopes and the sharpness.

    `queries` has a source for each that the layer uses, in that order. The last is the tokens' positions.
    """
    offsets, inside = locate_heads(heads, real, HEADS.key_size, HEADS.padded_key)
    tile = tl.load(queries[0] + offsets, inside, 0.0)
    latent_tile = tile
    if HEADS.latent:
        offsets, inside = locate_heads(heads, real, HEADS.value_size, HEAD)
        latent_tile = tl.load(queries[1] + offsets, inside, 0.0)
    slopes = 0.0
    if HEADS.sloped:
        slopes = tl.load(queries[1 + HEADS.latent] + heads % (HEADS.kv * HEADS.group))[:, None]
    sharpness = 1.0
    if HEADS.sharpens_after:
        positions = tl.load(queries[1 + HEADS.latent + HEADS.sloped] + heads // (HEADS.kv * HEADS.group), real, 0)
        start = tl.full(positions.shape, HEADS.sharpens_after, tl.float32)
        sharpness = (tl.log2(tl.maximum(positions.to(tl.float32), start)) / tl.log2(start))[:, None]
    return tile, latent_tile, slopes, sharpness


@triton.jit
def find_tile(
    starts: tl.tensor,
    runs: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    SKIPPED: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tl.tuple:
    """Cuts runs of over SKIPPED queries into tiles. Returns this one's run, its first query, and the total."""
    run = 0
    before = 0
    tiles = 0
    for first in range(0, runs, SEARCH_BLOCK):
        candidates = first + tl.arange(0, SEARCH_BLOCK)
        exists = candidates < runs
        sizes = (tl.load(starts + candidates + 1, exists, 0) - tl.load(starts + candidates, exists, 0)) * GROUP
        counts = tl.where(sizes > SKIPPED, tl.cdiv(sizes.to(tl.int32), QUERIES), 0)
        passed = tiles + tl.cumsum(counts, 0) <= tile
        run += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, counts, 0))
        tiles += tl.sum(counts)
    return run, (tile - before) * QUERIES, tiles
