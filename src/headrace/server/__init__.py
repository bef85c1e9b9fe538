"""The HTTP API server: SGLang's native routes, and those of OpenAI and Anthropic."""

from headrace.server.app import create_app

__all__ = ["create_app"]
