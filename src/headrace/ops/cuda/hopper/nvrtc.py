"""Compiles CUDA C++ with the NVRTC that torch's wheel brings, and keeps the results on disk."""

import ctypes
import hashlib
import logging
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from headrace.config.cache_dir import cache_folder, write_atomically

OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--device-as-default-execution-space", b"--ftz=true")
DIGEST_BYTES = 32

logger = logging.getLogger(__name__)


class CompileError(RuntimeError):
    pass


@cache
def is_available() -> bool:
    try:
        _library()
    except OSError as error:
        logger.warning("Long prompts and quantised weights will be slower, since NVRTC is missing: %s", error)
        return False
    return True


def cached_cubin(source: str) -> bytes:
    """A file starts with the digest of the rest, so a damaged one is compiled again."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    key = hashlib.sha256(repr((major.value, minor.value, OPTIONS, source)).encode()).hexdigest()
    path = cache_folder() / "cubins" / key[:32]
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(cubin := stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
            return cubin
    cubin, _ = compile_cubin(source)
    with suppress(OSError):  # the next launch then compiles it again
        write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def compile_cubin(source: str, *extra_options: bytes) -> tuple[bytes, str]:
    """The machine code, and the compiler's log."""
    library, program, options = _library(), ctypes.c_void_p(), (*OPTIONS, *extra_options)
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        failed = library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        log = _result(program, "ProgramLog").rstrip(b"\0").decode()
        if failed:
            raise CompileError(log)
        return _result(program, "CUBIN"), log
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _result(program: ctypes.c_void_p, name: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{name}Size")(program, ctypes.byref(size))
    getattr(_library(), f"nvrtcGet{name}")(program, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw


@cache
def _library() -> Any:
    """Importing torch has loaded it."""
    return ctypes.CDLL(f"libnvrtc.so.{(torch.version.cuda or '13').partition('.')[0]}")
