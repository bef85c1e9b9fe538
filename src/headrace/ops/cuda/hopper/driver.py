"""Loads and launches compiled kernels, and describes tensors to TMA, through the CUDA driver."""

import ctypes
import struct
from ctypes import byref, c_uint, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

# From cuda.h.
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
PROGRAMMATIC_STREAM_SERIALIZATION = 6
TENSOR_MAP_TYPES = {torch.uint8: 0, torch.float16: 6, torch.bfloat16: 9}
SWIZZLES = {32: 1, 64: 2, 128: 3}
L2_PROMOTION_256B = 3
TENSOR_MAP_BYTES = 128

TensorMap = bytes
Argument = Tensor | TensorMap | int | float | None
"""In a kernel, a pointer, a `TensorMap`, an `int`, a `float` or a null pointer."""


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.c_char_p),
        ("attribute_count", c_uint),
    )


PDL_ATTRIBUTE = struct.pack("i4xi60x", PROGRAMMATIC_STREAM_SERIALIZATION, 1)


class Kernel:
    """It is loaded on the current device."""

    def __init__(self, cubin: bytes, name: str, threads: int, shared_bytes: int) -> None:
        module, self._function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(self._function), module, name.encode())
        _call("cuFuncSetAttribute", self._function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        self._device = torch.cuda.current_device()
        self._config = LaunchConfig((1, 1, 1), (threads, 1, 1), shared_bytes, None, PDL_ATTRIBUTE, 1)

    def __call__(self, blocks: int, *arguments: Argument) -> None:
        """With programmatic dependent launch, on torch's current stream."""
        config = LaunchConfig.from_buffer_copy(self._config)  # another engine's thread may launch it too
        config.grid[0] = blocks
        config.stream = triton.runtime.driver.active.get_current_stream(self._device)
        pointers = (ctypes.c_char_p * len(arguments))(*map(_as_bytes, arguments))
        _call("cuLaunchKernelEx", byref(config), self._function, pointers, None)


@lru_cache(4096)
def tensor_map(
    address: int, dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> TensorMap:
    """The innermost axis comes first, and has no stride. The others' strides are in bytes.

    In shared memory a box is swizzled over the width of its rows. Outside the tensor, loads give zeros.
    """
    rank = len(sizes)
    buffer = ctypes.create_string_buffer(TENSOR_MAP_BYTES + 64)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % 64
    _call(
        "cuTensorMapEncodeTiled", c_void_p(aligned), TENSOR_MAP_TYPES[dtype], rank, c_void_p(address),
        (c_uint64 * rank)(*sizes), (c_uint64 * rank)(*strides), (c_uint32 * rank)(*box), (c_uint32 * rank)(*[1] * rank),
        0, SWIZZLES[box[0] * dtype.itemsize], L2_PROMOTION_256B, 0,
    )  # fmt: skip
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)


def _as_bytes(argument: Argument) -> bytes:
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, Tensor):
        return struct.pack("Q", argument.data_ptr())
    return struct.pack("f", argument) if isinstance(argument, float) else struct.pack("q", argument or 0)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        _library().cuGetErrorString(status, byref(reason := ctypes.c_char_p()))
        raise RuntimeError(f"{name} failed: {(reason.value or b'').decode()} ({status})")


@cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")
