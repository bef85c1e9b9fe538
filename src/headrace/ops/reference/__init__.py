"""Plain torch, on any device: the twin that every other kernel is tested against."""

from headrace.ops.reference.ops import ReferenceOps

__all__ = ["ReferenceOps"]
