"""The compiled library and its threads."""

import ctypes
import math
import os
import struct
import weakref
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

CALL_BYTES = 64 * 8  # sizeof(Call)

Argument = Tensor | int | float | None


def usable_cores() -> int:
    """Physical cores, as far as affinity, OMP_NUM_THREADS and a container's quota allow."""
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


class Native:
    def __init__(self, path: Path, threads: int) -> None:
        library = self._library = ctypes.CDLL(str(path))
        library.pool_create.argtypes = [ctypes.c_int64]
        library.pool_create.restype = ctypes.c_void_p
        library.pool_run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64]
        library.pool_destroy.argtypes = [ctypes.c_void_p]
        self.panel_width = ctypes.c_int64.in_dll(library, "panel_width").value
        self._pool = library.pool_create(threads)
        self.close = weakref.finalize(self, library.pool_destroy, self._pool)
        self.close.atexit = False  # a daemon thread may still be inside a call then

    def encode(self, kernel: str, arguments: tuple[Argument, ...]) -> bytes:
        """A `Call`: the kernel's address, then each argument as a pointer, an int64 or a double."""
        address = ctypes.addressof(ctypes.c_char.in_dll(self._library, kernel))
        layout = "".join("d" if isinstance(argument, float) else "q" for argument in arguments)
        words = [argument.data_ptr() if isinstance(argument, Tensor) else argument or 0 for argument in arguments]
        call = bytearray(CALL_BYTES)
        struct.pack_into("Q" + layout, call, 0, address, *words)
        return bytes(call)

    def run(self, calls: bytes) -> None:
        """The GIL is free meanwhile."""
        self._library.pool_run(self._pool, calls, len(calls) // CALL_BYTES)
