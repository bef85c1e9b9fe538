"""Detects a model's reasoning and tool-call parsers, by rendering a reply with its chat template and parsing it."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from headrace.frontend.parsers.declarations import ReasoningFormat, ToolFormat
from headrace.frontend.parsers.events import CallArguments, CallStart, Content
from headrace.frontend.parsers.formats import HERMES, REASONING_FORMATS, TOOL_FORMATS
from headrace.frontend.parsers.output_parser import OutputParser
from headrace.frontend.parsers.prompt import Start
from headrace.frontend.parsers.reader import TAG
from headrace.frontend.parsers.tools.schema import Tool

QUESTION, THOUGHT, ANSWER = "PROBE_QUESTION", "PROBE_THOUGHT", "PROBE_ANSWER"
ARGUMENTS = {"city": "Oslo", "days": 2}
TOOL = Tool("probe_tool", {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}})
THOUGHT_IN_TAGS = re.compile(rf"{TAG.pattern}\s*{THOUGHT}\s*{TAG.pattern}(\s*){ANSWER}")


class Template(Protocol):
    source: str
    takes_tools: bool

    def probe(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str: ...


class UnknownFormat(Exception):
    """The message says what the template does that no parser follows."""


def detect_tool_format(template: Template) -> ToolFormat:
    reply = _reply_with_call(template)
    marked = [
        each for each in TOOL_FORMATS if all(marker in template.source + reply for marker in each.template_markers)
    ]
    if not template.takes_tools:  # the model will be asked for the Hermes format
        return marked[0] if marked else HERMES
    if not reply:
        if not marked:
            raise UnknownFormat("the chat template does not show how this model writes a tool call")
        return marked[0]
    usual_tags = set(TAG.findall(_reply(template, {"content": ANSWER}, {}) + _reply(template, None, {})))
    # A parser forgives so much that it may read a neighbour's format too. The markers tell those apart.
    for candidate in (*marked, *TOOL_FORMATS):
        if _reads_call(candidate, reply, usual_tags):
            return candidate
    raise UnknownFormat(f"this model writes tool calls in an unknown format: {reply.strip()[:200]!r}")


def detect_reasoning_format(template: Template) -> ReasoningFormat | None:
    marked = [each for each in REASONING_FORMATS if all(marker in template.source for marker in each.template_markers)]
    message = {"content": ANSWER} | dict.fromkeys(["reasoning_content", "reasoning", "thinking"], THOUGHT)
    reply = _reply(template, message, {"enable_thinking": True, "thinking": True})
    between, answered, _ = reply.partition(THOUGHT)[2].partition(ANSWER)
    if not answered or not TAG.search(between):  # most templates leave past reasoning out
        return marked[0] if marked else None
    for candidate in marked:
        if between.lstrip().startswith(candidate.closing):
            return candidate
    if tags := THOUGHT_IN_TAGS.search(reply):
        return ReasoningFormat(("template",), (), opening=tags[1], closing=tags[2], gap=tags[3])
    shown = reply.replace(THOUGHT, "REASONING").replace(ANSWER, "ANSWER").strip()
    raise UnknownFormat(f"this model writes its reasoning in an unknown format: {shown[:200]!r}")


def _reply(template: Template, message: Mapping[str, Any] | None, variables: Mapping[str, Any]) -> str:
    """What follows a question: an assistant's message, or else the generation prompt. Empty if it is refused."""
    messages: list[Mapping[str, Any]] = [{"role": "user", "content": QUESTION}]
    if message is not None:
        messages.append({"role": "assistant", **message})
    text = template.probe(messages, {**variables, "add_generation_prompt": message is None})
    return text.rpartition(QUESTION)[2]


def _reply_with_call(template: Template) -> str:
    """Empty if the template writes no calls."""
    function = {"name": TOOL.name, "description": "A probe.", "parameters": TOOL.parameters}
    variables = {"tools": [{"type": "function", "function": function}]}
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):  # some templates take only a string
        call = {"id": "probe0001", "type": "function", "function": {"name": TOOL.name, "arguments": arguments}}
        reply = _reply(template, {"content": "", "tool_calls": [call]}, variables)
        if "Oslo" in reply:
            return reply.removeprefix(_reply(template, None, variables))
    return ""


def _reads_call(candidate: ToolFormat, reply: str, usual_tags: set[str]) -> bool:
    """Whether the call comes back whole, and no markup of its own is left before it as content."""
    layouts = [layout for layout in candidate.layouts if not layout.is_slip]
    parser = OutputParser(None, Start.ANSWER, layouts, [TOOL], (), separate_reasoning=True, constrained=False)
    events = parser.push(reply)
    if events and isinstance(events[0], Content) and usual_tags.issuperset(TAG.findall(events[0].text)):
        del events[0]
    match events:
        case [CallStart(TOOL.name), CallArguments(text), *_]:
            with suppress(ValueError):
                return bool(json.loads(text) == ARGUMENTS)
    return False
