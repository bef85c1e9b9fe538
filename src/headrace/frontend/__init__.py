"""The front end: request validation, tokenisation, chat templates, detokenisation and stop strings."""

from headrace.frontend.async_engine import AsyncEngine
from headrace.frontend.model_text import ModelText

__all__ = ["AsyncEngine", "ModelText"]
