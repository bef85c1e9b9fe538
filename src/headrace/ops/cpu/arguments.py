"""The values of the C structs that several kernels share, from tensors."""

import torch
from torch import Tensor

from headrace.ops.cpu.structs import Fields
from headrace.ops.types import Batch, Matrix, Norm, PagedCache, RopeCache

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float8_e4m3fn: 4}
FIRST_CODE = 3  # the quantised formats follow, in the order of `QuantDtype`


def rows_of(tensor: Tensor) -> Fields:
    strides = tensor.stride()
    assert tensor.dtype == torch.float32 and strides[1] == 1
    return {"data": tensor, "stride": strides[0]}


def heads_of(tensor: Tensor) -> Fields:
    strides = tensor.stride()
    assert tensor.dtype == torch.float32 and strides[2] == 1
    return {"data": tensor, "stride": strides[0], "head_stride": strides[1]}


def matrix_of(matrix: Matrix) -> Fields:
    if matrix.scheme is None or matrix.scales is None:
        data_format, scale_format, group = FORMATS[matrix.data.dtype], 0, 1
    else:
        data_format = FIRST_CODE + matrix.scheme.code
        scale_format, group = FORMATS[matrix.scales.dtype], matrix.scheme.group
    return {
        "data": matrix.data,
        "format": data_format,
        "outputs": matrix.outputs,
        "inputs": matrix.inputs,
        "scales": matrix.scales,
        "zeros": matrix.zeros,
        "scale_format": scale_format,
        "group": group,
        "integer": bool(matrix.scheme and matrix.scheme.input_block),
    }


def linear_of(output: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None, adds: bool = False) -> Fields:
    return {
        "output": rows_of(output),
        "x": rows_of(x),
        "tokens": len(x),
        "matrix": matrix_of(matrix),
        "bias": bias,
        "adds": adds,
    }


def cache_of(cache: PagedCache) -> Fields:
    layout = cache.layout
    return {
        "keys": cache.keys,
        "values": cache.values,
        "format": FORMATS[cache.keys.dtype],
        "table": cache.table,
        "table_stride": cache.table.stride(0),
        "page_size": cache.page_size,
        "heads": layout.heads,
        "head_size": layout.head_size,
        "window": layout.window or 0,
        "chunked": layout.chunked,
        "bidirectional": layout.bidirectional,
        "latent": layout.latent,
        "value_size": layout.value_size,
        "stride": layout.stride,
        "skips_first": layout.skips_first,
        "scales": cache.scales,
        "exponents": cache.states if cache.keys.dtype == torch.float16 else None,
    }


def batch_of(batch: Batch) -> Fields:
    return {"slots": batch.slots, "positions": batch.positions, "starts": batch.starts, "rows": len(batch.starts) - 1}


def rotary_of(norm: Norm | None, rope_cache: RopeCache) -> Fields:
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    return {"weight": weight, "eps": eps, "angles": rope_cache.angles, "rotary_dim": rope_cache.angles.shape[1]}
