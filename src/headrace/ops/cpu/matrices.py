"""Allocates and packs weight matrices in the layout of kernels/matrix.h."""

import torch
from torch import Tensor

from headrace.ops.cpu.arguments import matrix_of
from headrace.ops.cpu.library import Native
from headrace.ops.quant import QuantDtype, Quantized, QuantScheme
from headrace.ops.reference.ops import map_zeros
from headrace.ops.sizes import round_up
from headrace.ops.types import Matrix

HUGE_PAGE = 2 << 20
SLAB = 64 * HUGE_PAGE


class Matrices:
    def __init__(self, native: Native) -> None:
        self._native = native
        self._slab = torch.empty(0, dtype=torch.uint8)

    def allocate(
        self, outputs: int, inputs: int, stacked: int, scheme: QuantScheme | None, dtype: torch.dtype
    ) -> Matrix:
        rows = stacked * round_up(outputs, self._native.panel_width)
        if scheme is None:
            return Matrix(self._carve(rows * inputs, dtype), outputs, inputs, stacked)
        if self._suits_integer_dots(inputs, scheme, dtype):
            scheme = scheme._replace(input_block=self._native.input_block)
        codes = self._carve(rows * inputs * scheme.code.bits // 8, torch.uint8)
        table = (rows * scheme.groups(inputs), scheme.scale_dtype(dtype))
        scales, zeros = self._carve(*table), self._carve(*table) if scheme.zeros else None
        return Matrix(codes, outputs, inputs, stacked, scheme, scales, zeros)

    def write(self, matrix: Matrix, first: int, rows: Tensor | Quantized) -> None:
        index, output = divmod(first, matrix.outputs)
        first = index * round_up(matrix.outputs, self._native.panel_width) + output
        if isinstance(rows, Tensor):
            self._pack(matrix, first, rows)
            return
        self._pack(matrix, first, rows.codes)
        for table, values in ((matrix.scales, rows.scales), (matrix.zeros, rows.zeros)):
            if table is not None and values is not None:
                self._pack(Matrix(table, matrix.outputs, values.shape[1]), first, values)

    def _suits_integer_dots(self, inputs: int, scheme: QuantScheme, dtype: torch.dtype) -> bool:
        """A model in float32 keeps its inputs exact."""
        block = self._native.input_block
        if not block or dtype == torch.float32 or scheme.code == QuantDtype.FP8:
            return False
        return inputs % block == 0 and (scheme.group % block == 0 or scheme.group >= inputs)

    def _pack(self, matrix: Matrix, first: int, rows: Tensor) -> None:
        rows = rows.to("cpu", matrix.data.dtype).contiguous()
        self._native.call("pack", {"matrix": matrix_of(matrix), "rows": rows, "first": first, "count": len(rows)})

    def _carve(self, elements: int, dtype: torch.dtype) -> Tensor:
        """From large slabs, so that small matrices sit in huge pages too."""
        size = round_up(elements * dtype.itemsize, 64)
        if len(self._slab) < size:
            slab = map_zeros((max(size, SLAB) + HUGE_PAGE,), torch.uint8, huge_pages=True)
            self._slab = slab[-slab.data_ptr() % HUGE_PAGE :]
        data, self._slab = self._slab[:size], self._slab[size:]
        return data.view(dtype)
