"""Puts a kernel's source together: its constants, the wgmma instructions of its shapes, and its file."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from headrace.ops.cuda.hopper.driver import Kernel
from headrace.ops.cuda.hopper.nvrtc import cached_cubin

SOURCES = Path(__file__).parent / "kernels"
PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3", torch.int8: "s8"}


class Source(NamedTuple):
    name: str
    text: str
    threads: int
    shared_bytes: int


def assemble(name: str, dtype: torch.dtype, constants: Mapping[str, float], functions: Sequence[str]) -> Source:
    """`dtype` is that of the activations. Among the constants are THREADS and SHARED_BYTES."""
    lines = [f'#define HALF "{PTX_TYPES[dtype]}"', f"constexpr bool BF16 = {int(dtype == torch.bfloat16)};"]
    for constant, value in constants.items():
        kind, literal = ("float", value) if isinstance(value, float) else ("int", int(value))
        lines.append(f"constexpr {kind} {constant} = {literal};")
    text = "\n".join([*lines, *functions, _read(f"{name}.cu")])
    return Source(name, text, int(constants["THREADS"]), int(constants["SHARED_BYTES"]))


def load(sources: Sequence[Source]) -> list[Kernel]:
    with ThreadPoolExecutor() as threads:
        cubins = threads.map(cached_cubin, (source.text for source in sources))
    return [Kernel(cubin, name, *sizes) for cubin, (name, _, *sizes) in zip(cubins, sources, strict=True)]


def wgmma(name: str, n: int, dtype: torch.dtype, a_in_registers: bool = False, b_transposed: bool = False) -> str:
    """`name(d, a, b, accumulate)`: d[64, n] = a[64, k] b[n, k]ᵀ + d, where k spans 32 bytes.

    An instruction lists each of its registers, which C++ cannot do for any n.
    """
    sums, constraint, accumulator = ("int", "r", "s32") if dtype == torch.int8 else ("float", "f", "f32")
    outputs = [f'"+{constraint}"(d[{index}])' for index in range(n // 2)]
    a = [f'"r"(a[{index}])' for index in range(4)] if a_in_registers else ['"l"(a)']
    *operands, b, accumulate = (f"%{index}" for index in range(len(outputs) + len(a) + 2))
    d_list, a_list = ", ".join(operands[: n // 2]), ", ".join(operands[n // 2 :])
    immediates = [] if dtype == torch.int8 else [1, 1]  # the signs of a and b
    if dtype.itemsize == 2:
        immediates += [b_transposed] if a_in_registers else [False, b_transposed]
    kind = PTX_TYPES[dtype]
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{32 // dtype.itemsize}.{accumulator}.{kind}.{kind} "
        f"{{{d_list}}}, {f'{{{a_list}}}' if a_in_registers else a_list}, {b}, p"
        + "".join(f", {int(each)}" for each in immediates)
    )
    a_parameter = "const unsigned *a" if a_in_registers else "unsigned long long a"
    return f"""
void {name}({sums} (&d)[{n // 2}], {a_parameter}, unsigned long long b, int accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; {instruction}; }}"
                 : {", ".join(outputs)} : {", ".join(a)}, "l"(b), "r"(accumulate));
}}"""


@cache
def _read(file: str) -> str:
    """With the files that it includes, so that the cache's key covers them."""
    return re.sub(r'#include "(.+)"', lambda included: _read(included[1]), (SOURCES / file).read_text("utf-8"))
