"""Text in and text out: validating requests, tokenising, templates, detokenising and stop strings."""

from headrace.frontend.async_engine import AsyncEngine
from headrace.frontend.model_text import ModelText

__all__ = ["AsyncEngine", "ModelText"]
