"""Our own C kernels, compiled for this machine on first use. Weights keep their dtype, and arithmetic is float32."""

from headrace.ops.cpu.build import BuildError
from headrace.ops.cpu.ops import CpuOps

__all__ = ["BuildError", "CpuOps"]
