"""Loads the compiled C kernels with ctypes, and owns their thread pool."""

import ctypes
import struct
import weakref
from pathlib import Path

from torch import Tensor

from headrace.ops.cpu.build import BuildError
from headrace.ops.cpu.structs import Fields, kernel_structs

CALL_BYTES = 64 * 8  # sizeof(Call)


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
        self.input_block = ctypes.c_int64.in_dll(library, "input_block").value  # 0 without integer dot products
        self._kernels = {
            kernel: (struct.pack("P", ctypes.addressof(ctypes.c_char.in_dll(library, kernel))), layout)
            for structs in kernel_structs().values()
            for kernel, layout in structs.items()
        }
        self._pool = library.pool_create(threads)
        self.close = weakref.finalize(self, library.pool_destroy, self._pool)
        self.close.atexit = False  # a daemon thread may still be inside a call then

    def use_threads(self, count: int) -> None:
        """Uses `count` of the pool's threads. The others sleep."""
        self._library.pool_resize(self._pool, count)

    def encode(self, kernel: str, arguments: Fields, tensors: list[Tensor]) -> bytes:
        """A `Call` of kernels/kernel.h. It holds bare addresses, whose tensors are added to `tensors`."""
        address, layout = self._kernels[kernel]
        return (address + layout.pack(arguments, tensors)).ljust(CALL_BYTES, b"\0")

    def call(self, kernel: str, arguments: Fields) -> None:
        self.run(self.encode(kernel, arguments, []))

    def run(self, calls: bytes) -> None:
        """Runs encoded calls in order, with the GIL released."""
        self._library.pool_run(self._pool, calls, len(calls) // CALL_BYTES)
