"""The ways to run paged attention. Each module has `supports` and `run`, and a row in `ops/cuda/dispatch.py`."""
