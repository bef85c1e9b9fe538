"""Launches the Triton kernels. Storage, the embedding and batched matrix products are torch's own."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from headrace.ops.cuda.attention import narrow_attention_kernel, wide_attention_kernel
from headrace.ops.cuda.elementwise import add_norm_kernel, rotate_and_store_kernel, swiglu_kernel
from headrace.ops.cuda.gemv import gemv_kernel
from headrace.ops.cuda.sampler import draw_blocks_kernel, filter_kernel, mask_kernel
from headrace.ops.interface import Batch, HeadNorm, Matrix, PagedCache, SamplerTable
from headrace.ops.reference import ReferenceOps

SMALLEST_DOT = 16  # tl.dot takes no smaller side
SPLIT_PROGRAMS = 512  # narrow rows are split until there are about this many programs
MAX_SPLITS = 16
TILE_BYTES = 16384  # of keys, so that two stages of keys and values fit in any GPU's shared memory
SAMPLER_BLOCK = 4096


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class CudaOps(ReferenceOps):
    name = "cuda"
    records_ahead = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`device` is a CPU only under Triton's interpreter."""
        super().__init__(device, dtype)
        hopper = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)
        self._chain: dict[str, Any] = {"CHAINED": True, "launch_pdl": True} if hopper else {"CHAINED": False}
        self._arrivals = torch.zeros(SPLIT_PROGRAMS, dtype=torch.int32, device=device)  # zero between launches

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if x.shape[0] != 1:
            return super().linear(x, matrix, bias)
        output = x.new_empty(1, matrix.outputs)
        columns = min(2048, next_power_of_two(matrix.inputs))
        rows = 2 if columns > 1024 else 4
        gemv_kernel[(ceil_div(matrix.outputs, rows),)](
            output, x, matrix.data, bias, matrix.outputs, matrix.inputs, rows, columns, **self._chain
        )
        return output

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        output = torch.empty_like(residual)
        block = next_power_of_two(width)
        warps = min(16, max(1, block // 256))
        add_norm_kernel[(tokens,)](output, residual, update, weight, eps, width, block, num_warps=warps, **self._chain)
        return output

    def swiglu(self, x: Tensor) -> Tensor:
        tokens, width = x.shape[0], x.shape[1] // 2
        output = x.new_empty(tokens, width)
        block = min(1024, next_power_of_two(width))
        swiglu_kernel[(tokens * ceil_div(width, block),)](output, x, width, block, **self._chain)
        return output

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        kv_heads, head_size = cache.spec.heads, cache.spec.head_size
        query_heads = qkv.shape[1] // head_size - 2 * kv_heads
        queries = qkv.new_empty(qkv.shape[0], query_heads * head_size)
        block = 8
        programs = qkv.shape[0] * (ceil_div(query_heads, block) + ceil_div(kv_heads, block))
        rotate_and_store_kernel[(programs,)](
            queries, qkv, angles, *(norm or (None, None, 0.0)), *_paging(cache, batch),
            query_heads, kv_heads, head_size, cache.page_size, block, next_power_of_two(head_size // 2),
            num_warps=2, **self._chain,
        )  # fmt: skip
        return queries

    def attend(self, queries: Tensor, scale: float, cache: PagedCache, batch: Batch) -> Tensor:
        spec = cache.spec
        tokens, rows = queries.shape[0], batch.starts.shape[0] - 1
        group = queries.shape[1] // (spec.heads * spec.head_size)
        block_head = max(SMALLEST_DOT, next_power_of_two(spec.head_size))
        block = max(SMALLEST_DOT, min(64, TILE_BYTES // (block_head * self.cache_dtype.itemsize)))  # keys, wide queries
        narrow = max(SMALLEST_DOT, next_power_of_two(group))
        output = torch.empty_like(queries)
        tensors = (output, queries, *_paging(cache, batch), batch.starts, scale * math.log2(math.e))
        shape = (spec.window or 0, group, spec.heads, spec.head_size, cache.page_size)

        budget = max(1, SPLIT_PROGRAMS // spec.heads)
        partials = spec.heads * budget * narrow
        narrow_attention_kernel[(max(rows, min(budget, rows * MAX_SPLITS)) * spec.heads,)](
            *tensors, batch.live_rows,
            queries.new_empty(partials * block_head, dtype=torch.float32),
            queries.new_empty(partials, dtype=torch.float32),
            self._arrivals, *shape, narrow, block, block_head, budget, MAX_SPLITS,
            num_stages=2, **self._chain,
        )  # fmt: skip
        if batch.widest * group > narrow:
            # Each wide row adds at most one partly filled tile.
            tiles = tokens * group // block + min(rows, tokens * group // (narrow + 1))
            wide_attention_kernel[(tiles * spec.heads,)](
                *tensors, rows, *shape, block, block, block_head, narrow, BLOCK_ROWS=128,
                num_stages=2, **self._chain,
            )  # fmt: skip
        return output

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        vocab = logits.shape[1]
        mask_kernel[(len(bits), ceil_div(vocab, SAMPLER_BLOCK))](logits, rows, bits, vocab, SAMPLER_BLOCK)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        samples, vocab = logits.shape
        blocks = ceil_div(vocab, SAMPLER_BLOCK)
        output = logits.new_empty(samples, dtype=torch.int32)
        winners = logits.new_empty(samples, blocks, dtype=torch.int32)
        summaries = logits.new_empty(samples, blocks, 3, dtype=torch.float32)
        shared = (winners, summaries, logits, slots, positions, *table, vocab)
        draw_blocks_kernel[(samples, blocks)](*shared, SAMPLER_BLOCK, num_warps=8)
        filter_kernel[(samples,)](output, *shared, blocks, next_power_of_two(blocks), 4 * SAMPLER_BLOCK, num_warps=32)
        return output

    def record(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            first_output = forward()  # compiles kernels and sets up cuBLAS, neither of which a capture may do
            # Other threads, another engine's among them, may go on using the GPU meanwhile.
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                output = forward()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return first_output, replay

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @cached_property
    def _graph_pool(self) -> Any:
        """Graphs never run at the same time, so they share their scratch memory."""
        return torch.cuda.graph_pool_handle()


def _paging(cache: PagedCache, batch: Batch) -> tuple[Tensor, Tensor, Tensor, int, Tensor, Tensor]:
    return cache.keys, cache.values, cache.table, cache.table.stride(0), batch.slots, batch.positions
