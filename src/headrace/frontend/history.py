"""Puts messages into the form that a template expects."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from headrace.contract.errors import RequestError
from headrace.contract.media import Modality
from headrace.frontend.conversation import Message, Part, TextPart
from headrace.frontend.limits import MAX_CONTAINERS, MAX_VALUES

Entry = dict[str, Any]

STAND_INS: dict[Modality, str] = {"image": "\ufdd1", "audio": "\ufdd2"}  # noncharacters, for media within a content
STAND_IN = re.compile(f"([{''.join(STAND_INS.values())}])")
DEMANDED_ID_LENGTH = re.compile(r"id\s*\|\s*length\s*!=\s*(\d+)")  # Mistral's templates refuse any other


def normalize(messages: Sequence[Message], template_source: str) -> list[Entry]:
    """Content becomes a string, arguments a mapping, and a role that the template lacks the nearest that it has."""
    knows_developer = "'developer'" in template_source or '"developer"' in template_source
    id_length = int(demand[1]) if (demand := DEMANDED_ID_LENGTH.search(template_source)) else None
    _check_arguments(messages)
    entries = []
    for message in messages:
        entry: Entry = {"role": message.role, "content": _content(message)}
        entry |= message.model_dump(exclude_none=True, exclude={"content"})
        if message.role == "developer" and not knows_developer:
            entry["role"] = "system"
        if message.reasoning_content is not None:
            entry["thinking"] = message.reasoning_content  # gpt-oss's name for it
        for call in entry["tool_calls"]:
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
        for holder, key in [(entry, "tool_call_id"), *((call, "id") for call in entry["tool_calls"])]:
            if id_length and key in holder:
                holder[key] = holder[key][-id_length:].rjust(id_length, "0")
        if not message.tool_calls:
            del entry["tool_calls"]
        entries.append(entry)
    return entries


def spell_out_tools(entries: list[Entry], description: str) -> list[Entry]:
    """For a template that knows no tools: they, their calls and their results become text, in the Hermes format."""
    spelled: list[Entry] = []
    for are_results, run in groupby(entries, key=lambda entry: entry["role"] == "tool"):
        if are_results:  # in one turn, since some templates demand that user and assistant take turns
            results = (f"<tool_response>\n{_with_calls(entry)['content']}\n</tool_response>" for entry in run)
            spelled.append({"role": "user", "content": "\n".join(results)})
        else:
            spelled += map(_with_calls, run)
    if not (description := _text(description)):
        return spelled
    if spelled[0]["role"] == "system":
        return [spelled[0] | {"content": f"{spelled[0]['content']}\n\n{description}"}, *spelled[1:]]
    return [{"role": "system", "content": description}, *spelled]


def as_parts(content: str) -> list[dict[str, str]]:
    """The form in which the templates of multimodal models take a message."""
    modalities = {stand_in: modality for modality, stand_in in STAND_INS.items()}
    pieces = filter(None, STAND_IN.split(content)) if content else [""]
    return [{"type": modalities[each]} if each in modalities else {"type": "text", "text": each} for each in pieces]


def _with_calls(entry: Entry) -> Entry:
    calls = [_text(json.dumps(call["function"], ensure_ascii=False)) for call in entry.pop("tool_calls", ())]
    parts = [entry["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return entry | {"content": "\n".join(filter(None, parts))}


def _content(message: Message) -> str:
    if isinstance(message.content, str):
        return _text(message.content)
    runs = groupby(message.content, key=lambda part: isinstance(part, TextPart))
    return "".join(("\n" if is_text else "").join(map(_spelling, parts)) for is_text, parts in runs)


def _text(typed: str) -> str:
    return STAND_IN.sub("\ufffd", typed)


def _spelling(part: Part) -> str:
    return _text(part.text) if isinstance(part, TextPart) else STAND_INS[part.attachment().modality]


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
