"""The ways to run a grouped GEMM. Each module has `supports` and `run`, and a row in `ops/cuda/dispatch.py`."""
