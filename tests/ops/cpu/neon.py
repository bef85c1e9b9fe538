"""Runs the C kernels' NEON build under qemu-user, behind the same `CpuOps` as the host's build."""

import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from headrace.ops.cpu import CpuOps
from headrace.ops.cpu.build import SOURCES
from headrace.ops.cpu.library import CALL_BYTES, Native
from headrace.ops.sizes import round_up
from tests.support.c_kernels import build_once

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
MEMORY_BYTES = 1 << 28  # for the operands of one call


class NeonOps(CpuOps):
    def __init__(self, dtype):
        with patch("headrace.ops.cpu.ops.Native", EmulatedNative):
            super().__init__(dtype)
        # A call copies whole storages, so no matrix lies in a large slab.
        self._matrices._carve = lambda elements, dtype: torch.zeros(elements, dtype=dtype)


class EmulatedNative(Native):
    """Copies a call's operands into a file that the emulated process has mapped too, and back afterwards."""

    def __init__(self, path, threads):
        super().__init__(path, threads=1)  # the host's library only encodes calls
        with patch.dict(os.environ, CC=COMPILER):
            library = build_once(["-march=armv8.2-a+dotprod", "-Wall", "-Werror"])
        libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True).strip()
        with tempfile.TemporaryDirectory() as folder:
            host, memory = f"{folder}/host", f"{folder}/memory"
            subprocess.check_call([COMPILER, f"-I{SOURCES}", Path(__file__).with_name("neon_host.c"), "-o", host])
            self._memory = torch.from_file(memory, shared=True, size=MEMORY_BYTES, dtype=torch.uint8)
            command = [EMULATOR, "-L", Path(libc).resolve().parents[1], host, library, memory]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self._base, self.panel_width, self.input_block = map(int, self._process.stdout.readline().split())
        self.close = self._process.communicate

    def call(self, kernel, arguments):
        copies, end = {}, CALL_BYTES  # by a storage's address: its bytes, and where they lie in the file

        def relocate(value):
            nonlocal end
            if isinstance(value, dict):
                return {name: relocate(each) for name, each in value.items()}
            if not isinstance(value, torch.Tensor):
                return value
            storage = value.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage), end
                end = round_up(end + storage.nbytes(), 64)
            address = self._base + copies[storage.data_ptr()][1] + value.storage_offset() * value.itemsize
            return SimpleNamespace(data_ptr=lambda: address)

        self._memory.numpy()[:CALL_BYTES] = bytearray(self.encode(kernel, relocate(arguments), []))
        for content, start in copies.values():
            self._memory[start : start + len(content)] = content
        print(kernel, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n", f"{kernel} crashed under {EMULATOR}"
        for content, start in copies.values():
            content.copy_(self._memory[start : start + len(content)])
