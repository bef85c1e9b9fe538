"""Row-major weight matrices, which the Triton kernels read too. Of two 4-bit codes, the first has the low bits."""

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.quant import QuantDtype, Quantized, QuantScheme, quantize
from headrace.ops.sizes import ceil_div
from headrace.ops.types import LoRAWeights, Matrix


def allocate(
    outputs: int, inputs: int, stacked: int, scheme: QuantScheme | None, dtype: torch.dtype, device: torch.device
) -> Matrix:
    def empty(columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(stacked * outputs, columns, dtype=dtype, device=device)

    if scheme is None:
        return Matrix(empty(inputs, dtype), outputs, inputs, stacked)
    codes = empty(ceil_div(inputs * scheme.code.bits, 8), torch.uint8)
    scales = empty(scheme.groups(inputs), scheme.scale_dtype(dtype))
    zeros = torch.empty_like(scales) if scheme.zeros else None
    return Matrix(codes, outputs, inputs, stacked, scheme, scales, zeros)


def write(matrix: Matrix, first: int, rows: Tensor | Quantized) -> None:
    if isinstance(rows, Tensor):
        matrix.data[first : first + len(rows)].copy_(rows)
        return
    codes = rows.codes
    if rows.scheme.code.bits == 4:
        codes = functional.pad(codes, (0, matrix.inputs % 2))
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    for target, source in ((matrix.data, codes), (matrix.scales, rows.scales), (matrix.zeros, rows.zeros)):
        if target is not None and source is not None:
            target[first : first + len(source)].copy_(source)


def read(matrix: Matrix, dtype: torch.dtype, index: int = 0) -> Tensor:
    """One matrix of a stack, as [outputs, inputs]."""
    first, end = index * matrix.outputs, (index + 1) * matrix.outputs
    if matrix.scheme is None or matrix.scales is None:
        return matrix.data[first:end].to(dtype)
    rows = Quantized(matrix.scheme, matrix.data, matrix.scales, matrix.zeros).rows(first, end)
    if matrix.scheme.code.bits == 4:
        pairs = torch.stack([rows.codes & 15, rows.codes >> 4], dim=2)
        rows = rows._replace(codes=pairs.flatten(1)[:, : matrix.inputs])
    return rows.dequantize().to(dtype)


def round_inputs(x: Tensor, matrix: Matrix) -> Tensor:
    """As a W8A8 GEMM takes them, or a CPU's integer GEMM."""
    if matrix.scheme and matrix.scheme.input_block:
        return quantize(x, QuantScheme(QuantDtype.INT8, matrix.scheme.input_block)).dequantize().to(x.dtype)
    if not (matrix.scheme and matrix.scheme.quantizes_inputs and x.itemsize == 2):
        return x
    return quantize(x, QuantScheme(matrix.scheme.code, matrix.inputs)).dequantize().to(x.dtype)


def lora_delta(x: Tensor, lora: LoRAWeights, ids: Tensor) -> Tensor:
    """What LoRA adds to each row's output, in float32."""
    delta = x.new_zeros(len(x), lora.up.outputs, dtype=torch.float32)
    for each in set(ids.tolist()) - {0}:
        down, up = (read(stack, torch.float32, each - 1) for stack in (lora.down, lora.up))
        delta[ids == each] = x[ids == each].float() @ down.T @ up.T
    return delta
