"""The CPU backend: C kernels, compiled for the host on first use. Weights keep their dtype; arithmetic is float32."""

from headrace.ops.cpu.build import BuildError
from headrace.ops.cpu.ops import CpuOps

__all__ = ["BuildError", "CpuOps"]
