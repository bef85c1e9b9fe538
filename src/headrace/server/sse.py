"""Server-sent events (SSE), as the server and the router write them."""

from typing import Any

import msgspec

DONE = b"data: [DONE]\n\n"


def data_event(event: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)


def named_event(event: dict[str, Any]) -> bytes:
    """Anthropic's Messages and OpenAI's Responses name each event after its type."""
    return b"event: %b\n%b" % (event["type"].encode(), data_event(event))
