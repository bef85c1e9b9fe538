"""Normalises a request's chat messages into the dicts that a chat template is given."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from headrace.contract.multimodal import Modality
from headrace.errors import RequestError
from headrace.frontend.limits import MAX_CONTAINERS, MAX_VALUES
from headrace.frontend.protocol.chat import REASONING_KEYS, MediaPart, Message, TextPart

Entry = dict[str, Any]  # a message as transformers takes it, with a string for its content

STAND_INS: dict[Modality, str] = {"image": "\ufdd1", "audio": "\ufdd2"}  # noncharacters, for media within a content
STAND_IN = re.compile(f"([{''.join(STAND_INS.values())}])")


def normalize(messages: Sequence[Message]) -> list[Entry]:
    """Content becomes a string, and arguments a mapping."""
    _check_arguments(messages)
    entries = []
    for message in messages:
        entry: Entry = {"role": message.role, "content": _content(message)}
        entry |= message.model_dump(exclude_none=True, include={"name", "tool_calls", "tool_call_id"})
        if (reasoning := message.past_reasoning()) is not None:
            entry |= dict.fromkeys(REASONING_KEYS, reasoning)
        for call in entry["tool_calls"]:
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
        if not message.tool_calls:
            del entry["tool_calls"]
        entries.append(entry)
    return entries


def as_parts(content: str) -> list[dict[str, str]]:
    """The form in which the templates of multimodal models take a message."""
    modalities = {stand_in: modality for modality, stand_in in STAND_INS.items()}
    pieces = filter(None, STAND_IN.split(content)) if content else [""]
    return [{"type": modalities[each]} if each in modalities else {"type": "text", "text": each} for each in pieces]


def plain_text(typed: str) -> str:
    """Replaces any stand-in character that the caller typed, so that it is not taken for an image or audio."""
    return STAND_IN.sub("\ufffd", typed)


def _content(message: Message) -> str:
    runs = groupby(message.shown_parts(), key=lambda part: isinstance(part, TextPart))
    return "".join(("\n" if is_text else "").join(map(_part_text, parts)) for is_text, parts in runs)


def _part_text(part: TextPart | MediaPart) -> str:
    return plain_text(part.text) if isinstance(part, TextPart) else STAND_INS[part.attachment().modality]


def _check_arguments(messages: Sequence[Message]) -> None:
    """They are JSON inside of the body's strings, and so were not counted with it."""
    given = (call.function.arguments for message in messages for call in message.tool_calls)
    text = "".join(each for each in given if isinstance(each, str))
    if text.count("[") + text.count("{") > MAX_CONTAINERS or text.count(",") >= MAX_VALUES:
        raise RequestError(f"The arguments of past calls have over {MAX_CONTAINERS} brackets or {MAX_VALUES} values.")


def _arguments(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """What is not a JSON object is kept as text under one key, so that one bad call does not end a conversation."""
    if isinstance(arguments, dict):
        return arguments
    try:
        parsed = from_json(arguments or "{}")  # which, unlike json, refuses a lone surrogate
    except (ValueError, TypeError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"raw_arguments": arguments}
