"""Where the attention kernels find things.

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
    size: int
    page_size: int
    window: int  # 0 for none


@triton.jit
def locate_queries(
    tokens: tl.tensor, indices: tl.tensor, kv_head: tl.tensor, real: tl.tensor, HEADS: tl.constexpr, HEAD: tl.constexpr
) -> tl.tuple:
    """The offsets, [queries, HEAD], of a tile in the input and the output, and which of them exist."""
    elements = tl.arange(0, HEAD)[None, :]
    heads = (tokens * HEADS.kv + kv_head) * HEADS.group + indices % HEADS.group
    return heads[:, None] * HEADS.size + elements, real[:, None] & (elements < HEADS.size)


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
