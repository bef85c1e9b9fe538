"""The Transformers backend: transformers' own modelling code, over Headrace's paged attention."""

from headrace.models.transformers_backend.builder import HFModelBuilder
from headrace.models.transformers_backend.model import TransformersModel

__all__ = ["HFModelBuilder", "TransformersModel"]
