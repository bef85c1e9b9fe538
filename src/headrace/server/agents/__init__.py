"""OpenAI's Responses API and Anthropic's Messages API, as translations to and from a chat completion."""

from headrace.server.agents.routes import router

__all__ = ["router"]
