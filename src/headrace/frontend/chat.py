"""Chat messages as clients send them, and as templates expect them."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import AliasChoices, Field

from headrace.frontend.fields import Fields


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Function(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Fields):
    """Other keys are ignored: clients send replies back with additions of their own."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None


def normalize(messages: Sequence[Message], template_source: str) -> list[dict[str, Any]]:
    """Content becomes a string, arguments a mapping, and a role that the template lacks the nearest that it has."""
    knows_developer = "'developer'" in template_source or '"developer"' in template_source
    normalized = []
    for message in messages:
        entry = message.model_dump(exclude_none=True)
        if not isinstance(message.content, str):
            entry["content"] = "\n".join(part.text for part in message.content)
        if message.role == "developer" and not knows_developer:
            entry["role"] = "system"
        for call in entry["tool_calls"]:
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
        if not message.tool_calls:
            del entry["tool_calls"]
        normalized.append(entry)
    return normalized


def _arguments(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """What is not a JSON object is kept as text under one key, so that one bad call does not end a conversation."""
    if isinstance(arguments, dict):
        return arguments
    try:
        parsed = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"raw_arguments": arguments}
