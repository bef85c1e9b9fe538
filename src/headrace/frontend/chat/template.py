"""Renders chat messages with a checkpoint's Jinja template, in a sandbox, as transformers does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headrace.errors import RequestError, StartupError
from headrace.frontend.chat.messages import STAND_IN, as_parts

RESERVED_VARIABLES = frozenset({"chat_template", "messages"})
GREETING = ({"role": "user", "content": "Hello"},)
PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's part for training. Here it is only its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def check_variables(variables: Mapping[str, Any]) -> None:
    if reserved := RESERVED_VARIABLES.intersection(variables):
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise StartupError(f"The chat template is not valid Jinja: {error}") from None
        self.takes_strings = self._shows("probe text")
        self.takes_parts = self._shows([{"type": "text", "text": "probe text"}])
        self._probe_variables: dict[str, Any] = {}
        self.takes_tools = self._probe_for_tools()
        if self.takes_tools and not self.probe(GREETING):  # a `tool_use` template may not render without them
            self._probe_variables["tools"] = [PROBE_TOOL]

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        check_variables(variables)
        try:
            defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
            return self._template.render(defaults | dict(variables), messages=[*map(self._shaped, messages)])
        except Exception as error:  # a template can raise whatever its expressions can
            raise RequestError(f"The chat template refused these messages: {error}") from None

    def probe(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None) -> str:
        """The prompt, which is empty if the template refuses."""
        try:
            return self.render(messages, {**self._probe_variables, **(variables or {})})
        except RequestError:
            return ""

    def _shaped(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.takes_parts and (STAND_IN.search(message["content"]) or not self.takes_strings):
            return {**message, "content": as_parts(message["content"])}
        return message

    def _shows(self, content: Any) -> bool:
        """The text itself, and not Python's repr of the list that holds it."""
        try:
            prompt = self._template.render(messages=[{"role": "user", "content": content}], add_generation_prompt=True)
        except Exception:
            return False
        return "probe text" in prompt and "'probe text'" not in prompt

    def _probe_for_tools(self) -> bool:
        if prompt := self.probe(GREETING, {"tools": [PROBE_TOOL]}):
            return PROBE_TOOL["function"]["name"] in prompt
        return "tools" in self.source
