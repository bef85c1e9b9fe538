"""The CUDA backend: Triton kernels and CUDA graphs. No op here synchronises with the device."""

from headrace.ops.cuda.ops import CudaOps

__all__ = ["CudaOps"]
