"""The Triton kernels for the groups in `ops/custom/`."""
