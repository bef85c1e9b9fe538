"""The HTTP routes: SGLang's own, and OpenAI's."""

from headrace.server.app import create_app

__all__ = ["create_app"]
