"""Builds the C kernels once for all of pytest's workers."""

import fcntl
from pathlib import Path

from headrace.ops.cpu.build import NATIVE, build


def build_once(target_flags=(NATIVE,)):
    """One worker compiles, on all cores. The others wait, and then find the library in the cache."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build(target_flags)
