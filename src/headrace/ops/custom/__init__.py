"""Ops that only some model families need, a group to a file. A layer gets one with `ops.custom(Group)`.

Each is written in plain torch, which runs on any backend and is the reference that kernels are tested against.
"""
