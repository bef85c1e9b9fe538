"""Programmatic dependent launch (PDL): from Hopper on, a kernel may start while the one before it is finishing."""

import triton
import triton.language as tl


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Every program calls this before it writes anything, or reads what the kernel just before it writes.

    That kernel lets this one start only after its own wait. So all that is older is complete, and a program should
    load its weights and its indices first.
    """
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
