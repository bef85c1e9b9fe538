"""The general route: transformers' own modelling code, over our paged attention."""

from headrace.models.general.model import GeneralModel
from headrace.models.general.source import Source

__all__ = ["GeneralModel", "Source"]
