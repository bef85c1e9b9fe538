"""Ops that only some model families need, a group to a file. A layer gets one with `ops.custom(Group)`.

Each is written in plain torch, the reference that kernels are tested against. A backend with no kernels for it
captures that in its graphs, so an op that reads a tensor's values on the host needs kernels, or a `graph_break`.
"""
