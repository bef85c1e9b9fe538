"""Loads the compiled C kernels with ctypes, and owns their thread pool."""

import ctypes
import struct
import weakref
from pathlib import Path

from torch import Tensor

from headrace.ops.cpu.build import BuildError

CALL_BYTES = 64 * 8  # sizeof(Call)

Argument = Tensor | int | float | None


class Native:
    def __init__(self, path: Path, threads: int) -> None:
        try:
            library = self._library = ctypes.CDLL(str(path))
        except OSError as error:  # as on a file system that is mounted noexec
            raise BuildError(f"the kernels cannot be loaded ({error}). XDG_CACHE_HOME names another folder.") from None
        library.pool_create.argtypes = [ctypes.c_int64]
        library.pool_create.restype = ctypes.c_void_p
        library.pool_run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64]
        library.pool_resize.argtypes = [ctypes.c_void_p, ctypes.c_int64]
        library.pool_destroy.argtypes = [ctypes.c_void_p]
        self.panel_width = ctypes.c_int64.in_dll(library, "panel_width").value
        self._pool = library.pool_create(threads)
        self.close = weakref.finalize(self, library.pool_destroy, self._pool)
        self.close.atexit = False  # a daemon thread may still be inside a call then

    def use_threads(self, count: int) -> None:
        """Uses `count` of the pool's threads. The others sleep."""
        self._library.pool_resize(self._pool, count)

    def encode(self, kernel: str, arguments: tuple[Argument, ...]) -> bytes:
        """A `Call` of kernels/kernel.h: the kernel's address, then each argument as a pointer, an int64 or a double."""
        address = ctypes.addressof(ctypes.c_char.in_dll(self._library, kernel))
        layout = "".join("d" if isinstance(argument, float) else "q" for argument in arguments)
        words = [argument.data_ptr() if isinstance(argument, Tensor) else argument or 0 for argument in arguments]
        call = bytearray(CALL_BYTES)
        struct.pack_into("Q" + layout, call, 0, address, *words)
        return bytes(call)

    def run(self, calls: bytes) -> None:
        """Runs encoded calls in order, with the GIL released."""
        self._library.pool_run(self._pool, calls, len(calls) // CALL_BYTES)
