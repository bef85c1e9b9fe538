"""The front end: request validation, tokenisation, chat templates, detokenisation and stop strings."""

from headrace.frontend.async_engine import AsyncEngine
from headrace.frontend.tokenizer_bundle import TokenizerBundle

__all__ = ["AsyncEngine", "TokenizerBundle"]
