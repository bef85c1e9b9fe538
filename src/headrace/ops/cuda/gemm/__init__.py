"""Linear layers: GEMV for one token, and GEMM for a batch."""
