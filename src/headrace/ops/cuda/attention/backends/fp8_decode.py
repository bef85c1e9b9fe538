"""Decode attention over an FP8 cache, in CUDA C++ for sm_90: `hopper/kernels/fp8_decode_attention.cu`."""

from functools import cache

import torch

from headrace.ops.cuda.attention.call import AttentionCall
from headrace.ops.cuda.attention.cascade import FEWEST_BLOCKS
from headrace.ops.cuda.attention.layout import Heads
from headrace.ops.cuda.attention.tilings import Tiling
from headrace.ops.cuda.gpu import Gpu
from headrace.ops.cuda.hopper.driver import Kernel
from headrace.ops.cuda.hopper.source import Source, assemble, load

HEAD_SIZES = (64, 128, 256)
RUN = 16  # keys that a warp reads at once
WARPS, STAGES = 4, 3
QUERY_TILES = (8, 16)  # the larger takes more registers
MOST_SPLITS = 32


def supports(call: AttentionCall) -> bool:
    heads = call.heads
    if call.batch_invariant or not call.gpu.wgmma or call.cache.values.dtype != torch.float8_e4m3fn:
        return False
    plain = not (heads.latent or heads.sloped or heads.sharpens_after or heads.skips_first or heads.bidirectional)
    known_shape = heads.key_size == heads.value_size and heads.key_size in HEAD_SIZES and heads.page_size % RUN == 0
    return plain and known_shape and call.output.itemsize == 2 and call.short_queries == QUERY_TILES[-1]


def run(call: AttentionCall) -> None:
    batch, cache, heads, shared = call.batch, call.cache, call.heads, call.shared
    queries = QUERY_TILES[batch.widest * heads.group > QUERY_TILES[0]]
    rows, budget = len(batch.order), _budget(call.gpu, heads)
    groups = (shared.starts, shared.live_groups, shared.row_lengths, shared.row_offsets) if shared else (None,) * 4
    _kernels(call.gpu, heads, call.output.dtype, call.tilings.cascade)[queries](
        max(rows, min(budget, rows * MOST_SPLITS)) * heads.kv, call.output, call.queries[0], call.sinks,
        float(call.scale), cache.keys, cache.values, cache.scales, cache.table, cache.table.stride(0), batch.slots,
        batch.starts, batch.positions, batch.ahead, batch.order, batch.live_rows, *groups,
        *(call.prefix_partials or (None, None)), *call.new_partials(budget * queries), call.counters.arrivals,
    )  # fmt: skip


def source(gpu: Gpu, heads: Heads, dtype: torch.dtype, cascade: Tiling, queries: int) -> Source:
    sums = heads.value_size * queries
    constants = {
        "THREADS": 32 * WARPS,
        "SHARED_BYTES": WARPS * STAGES * 2 * RUN * heads.value_size,
        "BLOCKS_PER_SM": 4 if sums <= 1024 else 3 if heads.value_size <= 128 else 2,
        "STAGES": STAGES,
        "QUERIES": queries,
        "HEAD": heads.value_size,
        "KV_HEADS": heads.kv,
        "GROUP": heads.group,
        "PAGE": heads.page_size,
        "WINDOW": heads.window,
        "CHUNKED": heads.chunked,
        "CAP": heads.cap,
        "BUDGET": _budget(gpu, heads),
        "MOST_SPLITS": MOST_SPLITS,
        "PREFIX_QUERIES": cascade.queries,
        "PREFIX_KEYS": cascade.keys,
        "PREFIX_BUDGET": cascade.budget,
        "PREFIX_MOST_SPLITS": cascade.most_splits,
        "PREFIX_FEWEST_BLOCKS": FEWEST_BLOCKS.value,
    }
    return assemble("fp8_decode_attention", dtype, constants, [])


def _budget(gpu: Gpu, heads: Heads) -> int:
    """Keys are split until a KV head has about this many blocks."""
    return max(1, 4 * gpu.num_sms // heads.kv)


@cache
def _kernels(gpu: Gpu, heads: Heads, dtype: torch.dtype, cascade: Tiling) -> dict[int, Kernel]:
    sources = [source(gpu, heads, dtype, cascade, queries) for queries in QUERY_TILES]
    return dict(zip(QUERY_TILES, load(sources), strict=True))
