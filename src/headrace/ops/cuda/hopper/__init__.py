"""Warp-specialised kernels for sm_90, in CUDA C++. The Triton kernels are their fallback."""
