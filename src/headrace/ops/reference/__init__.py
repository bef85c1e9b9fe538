"""The reference backend: plain torch on any device. Every other kernel is tested against it."""

from headrace.ops.reference.ops import ReferenceOps

__all__ = ["ReferenceOps"]
