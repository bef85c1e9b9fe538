"""Prefill attention in CUDA C++ for sm_90: `hopper/kernels/prefill_attention.cu`."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.cuda.attention.call import AttentionCall
from headrace.ops.cuda.attention.layout import Heads
from headrace.ops.cuda.gpu import Gpu
from headrace.ops.cuda.hopper.driver import Kernel, TensorMap, tensor_map
from headrace.ops.cuda.hopper.source import Source, assemble, load, wgmma

BOX = 16  # keys in one TMA copy


class AttentionConfig(NamedTuple):
    consumers: int  # warpgroups, of 64 queries each
    block_n: int
    q_stages: int
    kv_stages: int = 2


# By the sizes of a key and a value.
CONFIGS = {
    (64, 64): AttentionConfig(3, 128, 2, 3),
    (128, 128): AttentionConfig(2, 128, 2),
    (192, 128): AttentionConfig(2, 128, 1),
    (256, 256): AttentionConfig(2, 80, 1),
}


def supports(call: AttentionCall) -> bool:
    return call.gpu.wgmma and not call.batch_invariant and takes(call.heads, call.output.dtype, call.cache.values.dtype)


def takes(heads: Heads, dtype: torch.dtype, cache_dtype: torch.dtype) -> bool:
    plain_scores = not (heads.latent or heads.sloped or heads.sharpens_after or heads.skips_first)
    known_shape = (heads.key_size, heads.value_size) in CONFIGS and heads.page_size % BOX == 0
    return plain_scores and known_shape and dtype == cache_dtype and dtype.itemsize == 2


def run(call: AttentionCall) -> None:
    output, cache, batch = call.output, call.cache, call.batch
    kernel = _kernel(call.gpu, call.heads, output.dtype, call.short_queries, output.stride(0) // call.heads.value_size)
    kernel(
        call.gpu.num_sms, _pool_map(cache.keys), _pool_map(cache.values), output, call.queries[0], call.sinks,
        float(call.scale), cache.table, cache.table.stride(0), batch.slots, batch.starts, batch.positions, batch.ahead,
        len(batch.order), call.counters.tiles,
    )  # fmt: skip


def source(heads: Heads, dtype: torch.dtype, short_queries: int, all_heads: int) -> Source:
    config = CONFIGS[heads.key_size, heads.value_size]
    queries = config.q_stages * 64 * config.consumers * heads.key_size
    entries = config.kv_stages * config.block_n * (heads.key_size + heads.value_size)
    constants = {
        "THREADS": 128 * (1 + config.consumers),
        "SHARED_BYTES": 2 * (queries + entries) + 256,  # the rest is tiles and barriers
        "HEAD_K": heads.key_size,
        "HEAD_V": heads.value_size,
        "HEADS": all_heads,
        "KV_HEADS": heads.kv,
        "GROUP": heads.group,
        "PAGE": heads.page_size,
        "WINDOW": heads.window,
        "CHUNKED": heads.chunked,
        "BIDIRECTIONAL": heads.bidirectional,
        "CAP": heads.cap,
        "SHORT_QUERIES": short_queries,
        **{name.upper(): value for name, value in config._asdict().items()},
    }
    functions = [
        wgmma("mma_scores", config.block_n, dtype),
        wgmma("mma_values", heads.value_size, dtype, a_in_registers=True, b_transposed=True),
    ]
    return assemble("prefill_attention", dtype, constants, functions)


@cache
def _kernel(gpu: Gpu, heads: Heads, dtype: torch.dtype, short_queries: int, all_heads: int) -> Kernel:
    return load([source(heads, dtype, short_queries, all_heads)])[0]


def _pool_map(pool: Tensor) -> TensorMap:
    """As [entries / 8, head size / 64, 8 entries, 64 elements], so that one copy lays a box out as wgmma reads it."""
    size = pool.shape[-1]
    sizes, strides = (64, 8, size // 64, pool.numel() // size // 8), (2 * size, 128, 16 * size)
    return tensor_map(pool.data_ptr(), pool.dtype, sizes, strides, (64, 8, size // 64, BOX // 8))
