"""Compiles every Triton kernel for a GPU that is not there, and prints each one's shared memory as JSON.

It runs as a script, because the tests themselves import Triton in its interpreter mode.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from headrace.contract.cache import CacheSpec
from headrace.ops import Batch, HeadNorm, SamplerTable
from headrace.ops.cuda import CudaOps


class AbsentDriver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_everything(ops, window):
    def values(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    indices = torch.zeros(64, dtype=torch.int64)
    batch = Batch(indices, indices, indices[:3], indices[:1], widest=64)
    cache = ops.new_cache(CacheSpec(8, 128, window), 2, 16, torch.zeros(2, 32, dtype=torch.int32))
    norm = HeadNorm(values(128), values(128), 1e-6) if window else None
    ops.linear(values(1, 4096), ops.new_matrix(64, 4096), values(64) if window else None)
    ops.add_norm(values(2, 4096), values(2, 4096) if window else None, values(4096), 1e-6)
    ops.swiglu(values(2, 28672))
    ops.attend(ops.rotate_and_store(values(64, 6144), torch.zeros(64, 128), norm, cache, batch), 0.1, cache, batch)
    ops.mask(values(2, 128256), indices, torch.zeros(2, 4008, dtype=torch.int32))
    ops.sample(values(2, 128256), indices, indices, SamplerTable(torch.zeros(2, 4), indices))


def main(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    shared_memory = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            shared_memory[compiled.name] = max(compiled.metadata.shared, shared_memory.get(compiled.name, 0))

        return launch

    JITFunction.__getitem__ = compile_only
    ops = CudaOps(torch.device("cpu"), torch.bfloat16)
    if capability >= 90:
        ops._chain = {"CHAINED": True, "launch_pdl": True}
    for window in (None, 4096):
        launch_everything(ops, window)
    print(json.dumps(shared_memory))


if __name__ == "__main__":
    main(int(sys.argv[1]))
