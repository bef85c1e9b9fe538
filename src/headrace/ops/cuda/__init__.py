"""Triton kernels and CUDA graphs. No op here waits for the device."""

from headrace.ops.cuda.ops import CudaOps

__all__ = ["CudaOps"]
