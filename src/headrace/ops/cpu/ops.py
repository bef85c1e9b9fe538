"""Calls the C kernels. Each argument list follows the struct of that kernel, field for field."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from headrace.contract.cache import CacheSpec
from headrace.ops.cpu.build import build
from headrace.ops.cpu.native import Argument, Native, usable_cores
from headrace.ops.cpu.recording import Arena, Recording
from headrace.ops.interface import Batch, HeadNorm, Matrix, Norm, PagedCache, SamplerTable
from headrace.ops.reference.ops import ReferenceOps, map_zeros

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
KEY_RUN = 16
CACHE_LINE = 16  # in float32 elements
HUGE_PAGE = 2 << 20
SLAB = 64 * HUGE_PAGE


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class CpuOps(ReferenceOps):
    name = "cpu"
    page_multiple = KEY_RUN
    batch_invariant = True

    def __init__(self, dtype: torch.dtype, library: Path | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self.cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        self._native = Native(library or build(), usable_cores())
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._arena: Arena = {}
        self._recording: Recording | None = None

    def new_matrix(self, outputs: int, inputs: int) -> Matrix:
        # Matrices are carved from large slabs, so that small ones sit in huge pages too.
        size = round_up(round_up(outputs, self._native.panel_width) * inputs * self.weight_dtype.itemsize, 64)
        if len(self._slab) < size:
            slab = map_zeros((max(size, SLAB) + HUGE_PAGE,), torch.uint8, huge_pages=True)
            self._slab = slab[-slab.data_ptr() % HUGE_PAGE :]
        data, self._slab = self._slab[:size], self._slab[size:]
        return Matrix(data.view(self.weight_dtype), outputs, inputs)

    def write_matrix(self, matrix: Matrix, first: int, rows: Tensor) -> None:
        self._call("pack", *_matrix(matrix), rows.to("cpu", self.weight_dtype).contiguous(), first, len(rows))

    def new_cache(self, spec: CacheSpec, pages: int, page_size: int, table: Tensor) -> PagedCache:
        keys = self.zeros((pages, spec.heads, page_size // KEY_RUN, spec.head_size, KEY_RUN), self.cache_dtype)
        values = self.zeros((pages, spec.heads, page_size, round_up(spec.head_size, KEY_RUN)), self.cache_dtype)
        return PagedCache(keys, values, table, spec, page_size)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        output = self._empty(len(token_ids), matrix.inputs)
        self._call("embed", *_rows(output), *_matrix(matrix), token_ids, len(token_ids))
        return output

    def gather(self, x: Tensor, tokens: Tensor) -> Tensor:
        return self._empty(len(tokens), x.shape[1]).copy_(super().gather(x, tokens))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        output = self._empty(*x.shape)
        self._call("norm", *_rows(output), *_rows(x), norm.weight, float(norm.eps), *x.shape)
        return output

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = self.norm(x, norm) if norm else x
        output = self._empty(len(x), matrix.outputs) if residual is None else residual
        self._call("linear", *_rows(output), *_rows(x), len(x), *_matrix(matrix), bias, residual is not None)
        if not gated:
            return output
        activated = self._empty(len(x), matrix.outputs // 2)
        self._call("swiglu", *_rows(activated), *_rows(output), *activated.shape)
        return activated

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        query_heads = qkv.shape[1] // cache.spec.head_size - 2 * cache.spec.heads
        head_norm = norm or (None, None, 0.0)
        self._call("rotate_and_store", *_rows(qkv), len(qkv), query_heads, angles, *head_norm, *_paging(cache, batch))
        return qkv[:, : query_heads * cache.spec.head_size]

    def attend(self, queries: Tensor, scale: float, cache: PagedCache, batch: Batch) -> Tensor:
        output = self._empty(*queries.shape)
        group = queries.shape[1] // (cache.spec.heads * cache.spec.head_size)
        self._call("attend", *_rows(output), *_rows(queries), group, float(scale), *_paging(cache, batch))
        return output

    def mask(self, logits: Tensor, numbers: Tensor, bits: Tensor) -> None:
        self._call("mask", *_rows(logits), logits.shape[1], numbers, bits, len(logits), bits.shape[1])

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        output = torch.empty(len(logits), dtype=torch.int32)
        noisy = self._empty(*logits.shape)
        self._call("sample", output, *_rows(logits), *_rows(noisy), *logits.shape, slots, positions, *table)
        return output

    def record(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        recording = self._recording = Recording(self._native, self._arena)
        try:
            with recording:
                output = forward()
        finally:
            self._recording = None
        recording.end_segment()

        def replay() -> Tensor:
            recording.replay()
            return output

        return output, replay

    def close(self) -> None:
        self._native.close()

    def _empty(self, rows: int, columns: int) -> Tensor:
        # Rows have room for whole vectors, and are an odd number of cache lines apart, so they share no cache set.
        stride = round_up(columns, 2 * CACHE_LINE) + CACHE_LINE
        buffer = (
            self._recording.allocate(rows * stride)
            if self._recording
            else torch.empty(rows * stride, dtype=torch.float32)
        )
        return buffer.as_strided((rows, columns), (stride, 1))

    def _call(self, kernel: str, *arguments: Argument) -> None:
        if self._recording:
            self._recording.add(kernel, arguments)
        else:
            self._native.run(self._native.encode(kernel, arguments))


def _rows(tensor: Tensor) -> tuple[Argument, ...]:
    assert tensor.dtype == torch.float32 and tensor.stride(1) == 1
    return tensor, tensor.stride(0)


def _matrix(matrix: Matrix) -> tuple[Argument, ...]:
    return matrix.data, FORMATS[matrix.data.dtype], matrix.outputs, matrix.inputs


def _paging(cache: PagedCache, batch: Batch) -> tuple[Argument, ...]:
    spec = cache.spec
    return (
        *(cache.keys, cache.values, FORMATS[cache.keys.dtype], cache.table, cache.table.stride(0)),
        *(cache.page_size, spec.heads, spec.head_size, spec.window or 0),
        *(batch.slots, batch.positions, batch.starts, len(batch.starts) - 1),
    )
