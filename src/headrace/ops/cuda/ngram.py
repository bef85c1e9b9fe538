"""N-gram drafting (prompt lookup)."""

import triton
import triton.language as tl


@triton.jit
def ngram_propose_kernel(
    proposals: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    computed: tl.tensor,
    slots: tl.tensor,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    DRAFTS: tl.constexpr,
    DRAFTS_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row. A match ranks by its size, and then by its end."""
    slot = tl.load(slots + tl.program_id(0))
    if slot < 0:
        return
    tokens += slot * tokens_stride
    length = tl.load(computed + slot).to(tl.int32) + 1
    best = length - 1
    for first in range(1, length, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        matching = ends < length
        sizes = tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(1, LONGEST + 1):
            inside = (ends < length) & (ends >= back)
            wanted = tl.load(tokens + tl.maximum(length - back, 0))
            matching &= tl.load(tokens + ends - back, inside, -1) == wanted
            sizes += matching.to(tl.int32)
        best = tl.maximum(best, tl.max(tl.where(sizes > 0, sizes * length + ends, 0)))
    source = best % length
    offsets = tl.arange(0, DRAFTS_PADDED)
    drafts = tl.load(tokens + source + offsets % (length - source))
    proposals += tl.program_id(0) * (1 + DRAFTS)
    tl.store(proposals, tl.where(best // length >= SHORTEST, DRAFTS, 0))
    tl.store(proposals + 1 + offsets, drafts, offsets < DRAFTS)
    tl.store(tokens + length + offsets, drafts, offsets < DRAFTS)
