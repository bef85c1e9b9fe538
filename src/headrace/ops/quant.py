"""Weight quantisation: the four dtypes that kernels take. Every checkpoint format unpacks into one of them."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.sizes import ceil_div

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8)  # of a group's range, tried when quantising to 4 bits


class QuantDtype(IntEnum):
    INT8 = 0  # two's complement
    FP8 = 1  # e4m3fn
    INT4 = 2  # 0 to 15, less the zero point, which is 8 unless one is stored
    FP4 = 3  # e2m1, with the sign in bit 3

    @property
    def bits(self) -> int:
        return 8 if self in (QuantDtype.INT8, QuantDtype.FP8) else 4


class QuantScheme(NamedTuple):
    """A weight is (its code's value - zero point) * scale."""

    code: QuantDtype
    group: int  # so many neighbouring inputs of one output share a scale and a zero point; the last group may be short
    zeros: bool = False  # zero points are stored
    quantizes_inputs: bool = False  # W8A8: kernels may round 16-bit inputs to the code too, with a scale for each token
    input_block: int = 0  # set by kernels that round inputs to int8, with a scale for each so many

    def groups(self, inputs: int) -> int:
        return ceil_div(inputs, self.group)

    def scale_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        """Of zero points too. The groups of 4-bit codes are so small that their size counts."""
        return torch.float32 if self.code.bits == 8 else weight_dtype

    def row_bytes(self, inputs: int, weight_dtype: torch.dtype) -> int:
        tables = (1 + self.zeros) * self.groups(inputs) * self.scale_dtype(weight_dtype).itemsize
        return ceil_div(inputs * self.code.bits, 8) + tables


class Quantized(NamedTuple):
    """Quantised rows of a matrix, before they are packed in a backend's layout."""

    scheme: QuantScheme
    codes: Tensor  # [outputs, inputs] uint8, one code in each byte
    scales: Tensor  # [outputs, groups] float32
    zeros: Tensor | None = None  # likewise, if the scheme has them
    order: Tensor | None = None  # [inputs] int64: column j of `codes` belongs to input order[j]; None is in order

    def rows(self, first: int, end: int) -> Quantized:
        zeros = None if self.zeros is None else self.zeros[first:end]
        return self._replace(codes=self.codes[first:end], scales=self.scales[first:end], zeros=zeros)

    def columns(self, run: range, group: int) -> Quantized:
        """In groups of that size, none of which reaches across two of the present ones."""
        groups = torch.arange(run.start, run.stop, group, device=self.codes.device) // self.scheme.group
        zeros = None if self.zeros is None else self.zeros[:, groups]
        codes = self.codes[:, run.start : run.stop].contiguous()
        return Quantized(self.scheme._replace(group=group), codes, self.scales[:, groups], zeros)

    def dequantize(self) -> Tensor:
        """[outputs, inputs] in float32, with the inputs in order."""
        code, group = self.scheme.code, self.scheme.group

        def spread(table: Tensor) -> Tensor:
            return table.float().repeat_interleave(group, dim=1)[:, : self.codes.shape[1]]

        values = _values(code, self.codes)
        if self.zeros is not None:
            values -= spread(self.zeros)
        elif code == QuantDtype.INT4:
            values -= 8
        values *= spread(self.scales)
        return values if self.order is None else values[:, self.order.argsort()]


def quantize(rows: Tensor, scheme: QuantScheme) -> Quantized:
    """Rounds to the nearest code. The scheme is one of 8 bits without zero points, or INT4 with them."""
    inputs = rows.shape[1]
    groups = functional.pad(rows.float(), (0, -inputs % scheme.group)).unflatten(1, (-1, scheme.group))
    zeros = None
    if scheme.code == QuantDtype.INT4:
        codes, scales, zeros = _fit_int4(groups)
    elif scheme.code == QuantDtype.INT8:
        scales = _positive(groups.abs().amax(2, keepdim=True) / 127)
        codes = (groups / scales).round().to(torch.int8).view(torch.uint8)
    else:
        scales = _positive(groups.abs().amax(2, keepdim=True) / 448)
        codes = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantized(scheme, codes.flatten(1)[:, :inputs], scales[..., 0], None if zeros is None else zeros[..., 0])


def _fit_int4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each group takes the clipping that leaves it the least squared error."""
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    step = _positive((high - low) / 15)
    zeros = (-low / step).round()

    def rounded(scales: Tensor) -> Tensor:
        return ((groups / scales).round() + zeros).clamp(0, 15)

    tried = torch.cat([step * clipping for clipping in CLIPPINGS], dim=2)
    errors = [((rounded(each) - zeros) * each - groups).square().sum(2) for each in tried.split(1, dim=2)]
    scales = tried.gather(2, torch.stack(errors, dim=2).argmin(2, keepdim=True))
    return rounded(scales).to(torch.uint8), scales, zeros


def _positive(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales == 0, 1.0)


def _values(code: QuantDtype, codes: Tensor) -> Tensor:
    if code == QuantDtype.FP4:
        magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]
    return codes.view(
        {QuantDtype.INT8: torch.int8, QuantDtype.FP8: torch.float8_e4m3fn, QuantDtype.INT4: torch.uint8}[code]
    ).float()
