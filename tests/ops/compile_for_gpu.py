"""Compiles every Triton kernel for a GPU that is not there, and prints the share of its shared memory that each takes.

It runs as a script, because the tests themselves import Triton in its interpreter mode.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from headrace.contract.cache import CacheSpec
from headrace.ops import Batch, HeadNorm, Norm, SamplerTable, SharedPrefixes
from headrace.ops.cuda import CudaOps
from headrace.ops.cuda.gpu import Gpu


class AbsentDriver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


CARDS = {80: (108, 163 << 10), 89: (128, 99 << 10), 90: (132, 227 << 10)}
"""Processors, and the shared memory that a block may have, by NVIDIA's tables: A100, RTX 4090 and H100."""


def launch_everything(ops, window):
    def values(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    indices = torch.zeros(64, dtype=torch.int64)
    batch = Batch(indices, indices, indices[:5], indices[:4], indices[:1], SharedPrefixes(*[indices] * 6), widest=64)
    cache = ops.new_cache(CacheSpec(8, 128, window), 2, 16 if window else 64, torch.zeros(2, 32, dtype=torch.int32))
    norm = HeadNorm(values(128), values(128), 1e-6) if window else None
    for tokens in (1, 16, 200, 4096):
        passes = {"norm": Norm(values(1024), 1e-6), "gated": True} if window else {"residual": values(tokens, 4096)}
        ops.linear(values(tokens, 1024), ops.new_matrix(4096, 1024), values(4096) if window else None, **passes)
    ops.attend(ops.rotate_and_store(values(64, 6144), torch.zeros(64, 128), norm, cache, batch), 0.1, cache, batch)
    ops.mask(values(2, 128256), indices.int(), torch.zeros(2, 4008, dtype=torch.int32))
    ops.sample(values(2, 128256), indices, indices, SamplerTable(torch.zeros(2, 4), indices))
    ops.log_softmax(values(2, 128256))


def main(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    shared_memory = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            shared_memory[compiled.name] = max(
                compiled.metadata.shared / gpu.shared_bytes, shared_memory.get(compiled.name, 0)
            )

        return launch

    JITFunction.__getitem__ = compile_only
    cpu = torch.device("cpu")
    gpu = Gpu(cpu, *CARDS[capability], hopper=capability >= 90, tma=capability >= 90)
    for window, batch_invariant in ((None, False), (4096, False), (None, True)):
        launch_everything(CudaOps(cpu, torch.bfloat16, batch_invariant, gpu), window)
    print(json.dumps(shared_memory))


if __name__ == "__main__":
    main(int(sys.argv[1]))
