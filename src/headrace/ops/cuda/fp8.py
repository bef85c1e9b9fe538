"""FP8 (e4m3) conversions on plain bytes, which need no FP8 hardware."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def as_bytes(pool: Tensor) -> Tensor:
    return pool.view(torch.uint8) if pool.dtype == torch.float8_e4m3fn else pool


@triton.jit
def from_float8(codes: tl.tensor) -> tl.tensor:
    """To float16."""
    if tl.target_info.cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # the same bits there give the value over 256
        bits = codes.to(tl.uint16)
        values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def divide_by_scale(x: tl.tensor, cache_scales: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Before `x` is stored in a cache that may have scales."""
    if cache_scales is not None:
        x = tl.div_rn(x.to(tl.float32), tl.load(cache_scales + offsets))
    return x


@triton.jit
def store_rounded(target: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    """To bytes it stores e4m3, rounded to nearest even and saturated."""
    if target.dtype.element_ty == tl.uint8:
        exact = values.to(tl.float32)
        magnitude = tl.minimum(tl.abs(exact), 448.0)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 15  # the sum's last place is 2^-9
        sign = exact.to(tl.int32, bitcast=True) >> 24 & 0x80
        tl.store(target, (tl.where(magnitude < 2.0**-6, subnormal, normal) | sign).to(tl.uint8), inside)
    else:
        tl.store(target, values, inside)
