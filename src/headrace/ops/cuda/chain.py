"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it is finishing."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Every program calls this before it touches memory that an earlier kernel of the step writes or reads."""
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
