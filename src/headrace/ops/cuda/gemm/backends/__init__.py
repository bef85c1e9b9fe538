"""The ways to run a linear layer. Each module has `supports` and `run`, and a row in `ops/cuda/dispatch.py`."""
