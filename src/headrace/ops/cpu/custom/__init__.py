"""The C kernels' subclasses of the groups in `ops/custom/`."""
