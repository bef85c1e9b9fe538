"""The ways to run a linear layer. Each module has `supports` and `run`, and a row in `dispatch.BACKENDS`."""
