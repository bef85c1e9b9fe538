"""Text in and text out: validating requests, tokenising, templates, detokenising and stop strings."""

from headrace.frontend.frontend import Frontend
from headrace.frontend.text import ModelText

__all__ = ["Frontend", "ModelText"]
