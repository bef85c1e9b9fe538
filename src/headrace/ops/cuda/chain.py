"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it is finishing."""

import triton
import triton.language as tl

PREFETCHERS = tl.constexpr(128)  # one for each thread of four warps


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Every program calls this before it writes anything, or reads what the kernel just before it writes.

    That kernel lets this one start only after its own wait. So all that is older is complete, and a program should
    load its weights and its indices first.
    """
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, size: tl.tensor) -> None:
    """Starts bringing `size` bytes from each address into L2. Both are multiples of 16, and this too needs Hopper."""
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [addresses, size], tl.int32, is_pure=False, pack=1)
