"""Flattens tensors into the C kernels' argument structs, field for field."""

import torch
from torch import Tensor

from headrace.ops.cpu.library import Argument
from headrace.ops.types import Batch, Matrix, Norm, PagedCache, RopeCache

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float8_e4m3fn: 4}
FIRST_CODE = 3  # the quantised formats follow, in the order of `QuantDtype`

Fields = tuple[Argument, ...]


def rows_of(tensor: Tensor) -> Fields:
    assert tensor.dtype == torch.float32 and tensor.stride(1) == 1
    return tensor, tensor.stride(0)


def heads_of(tensor: Tensor) -> Fields:
    assert tensor.dtype == torch.float32 and tensor.stride(2) == 1
    return tensor, *tensor.stride()[:2]


def matrix_of(matrix: Matrix) -> Fields:
    if matrix.scheme is None or matrix.scales is None:
        return matrix.data, FORMATS[matrix.data.dtype], matrix.outputs, matrix.inputs, None, None, 0, 1
    code, group = matrix.scheme.code, matrix.scheme.group
    tables = (matrix.scales, matrix.zeros, FORMATS[matrix.scales.dtype], group)
    return matrix.data, FIRST_CODE + code, matrix.outputs, matrix.inputs, *tables


def linear_of(output: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None, adds: bool = False) -> Fields:
    return *rows_of(output), *rows_of(x), len(x), *matrix_of(matrix), bias, adds


def cache_of(cache: PagedCache) -> Fields:
    layout = cache.layout
    exponents = cache.states if cache.keys.dtype == torch.float16 else None
    return (
        *(cache.keys, cache.values, FORMATS[cache.keys.dtype], cache.table, cache.table.stride(0), cache.page_size),
        *(layout.heads, layout.head_size, layout.window or 0, layout.chunked, layout.bidirectional),
        *(layout.latent, layout.value_size, layout.stride, layout.skips_first, cache.scales, exponents),
    )


def paging_of(cache: PagedCache, batch: Batch) -> Fields:
    return *cache_of(cache), batch.slots, batch.positions, batch.starts, len(batch.starts) - 1


def rotary_of(norm: Norm | None, rope_cache: RopeCache) -> Fields:
    return *((norm.weight, float(norm.eps)) if norm else (None, 0.0)), rope_cache.angles, rope_cache.angles.shape[1]


def streams_of(streams: Tensor, width: int, shares: Tensor) -> Fields:
    return len(streams), width, streams.shape[1] // width, *rows_of(streams), *rows_of(shares)
