"""A model's reasoning format and tool-call format, with the parser and grammars that follow from them."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from headrace.errors import RequestError, StartupError
from headrace.frontend.parsers.declarations import ReasoningFormat, ToolFormat
from headrace.frontend.parsers.detection import Template, UnknownFormat, detect_reasoning_format, detect_tool_format
from headrace.frontend.parsers.formats import HERMES, REASONING_FORMATS, TOOL_FORMATS
from headrace.frontend.parsers.grammar import answer_header, calls_rule, reasoning_rule, text_or_calls_rule
from headrace.frontend.parsers.lark import Lark, grammar_tokens
from headrace.frontend.parsers.output_parser import OutputParser
from headrace.frontend.parsers.prompt import Start, find_start, turn_tags
from headrace.frontend.parsers.reader import TAG
from headrace.frontend.parsers.tools.schema import Tool
from headrace.frontend.tokenizer.tokenizer import Tokenizer

Format = TypeVar("Format", ToolFormat, ReasoningFormat)

TOOL_INSTRUCTIONS = """\
You can call these functions, each described by a JSON schema:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON between these tags, once for each call:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


class ChatFormat:
    def __init__(
        self,
        template: Template | None,
        tokenizer: Tokenizer,
        reasoning_parser: str = "auto",
        tool_call_parser: str = "auto",
    ) -> None:
        thinking = _named("--reasoning-parser", reasoning_parser, REASONING_FORMATS)
        calls = _named("--tool-call-parser", tool_call_parser, TOOL_FORMATS)
        self._unknown_reasoning = self._unknown_calls = ""  # why detection failed
        if template and reasoning_parser == "auto":
            try:
                thinking = detect_reasoning_format(template)
            except UnknownFormat as cause:
                self._unknown_reasoning = str(cause)
        if tool_call_parser == "auto":
            try:
                calls = detect_tool_format(template) if template else HERMES
            except UnknownFormat as cause:
                self._unknown_calls = str(cause)
        self.reasoning_parser = thinking.names[0] if thinking else None
        self.tool_call_parser = calls.names[0] if calls else None
        self._thinking = thinking
        self._layouts = calls.layouts if calls else ()
        if calls and template and not template.takes_tools:
            # The model will be given `describe_tools`, and may follow either that or its training.
            triggers = {layout.trigger for layout in calls.layouts}
            self._layouts += tuple(layout for layout in HERMES.layouts if layout.trigger not in triggers)

        added = tokenizer.added_tokens
        special = {tag for tag, token_id in added.items() if token_id in tokenizer.special_ids}
        markup = " ".join([thinking.markup if thinking else "", *(layout.markup for layout in self._layouts)])
        tags = {tag: added[tag] for tag in TAG.findall(markup) if tag in added}
        self._special = frozenset(special.intersection(tags))
        self.marker_ids = frozenset(tags[tag] for tag in self._special)
        self._grammar_tokens = {tag: token for tag, token in grammar_tokens(tokenizer).items() if tag in tags}
        self._turn_tags = turn_tags(template.source if template else "", special, thinking)
        self.thinking_ids: tuple[list[int], list[int]] | None = None  # the tokens that open and close reasoning
        if thinking:
            encode = partial(tokenizer.encode, add_special_tokens=False)
            self.thinking_ids = encode(thinking.opening.strip()), encode(thinking.closing)

    def describe_tools(self, tools: Sequence[dict[str, Any]]) -> str:
        """Text for the system message, for a template that ignores `tools`."""
        return TOOL_INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))

    def check_readable(self, tools: Sequence[Tool], separate_reasoning: bool) -> None:
        """Refuses a request whose calls or reasoning would come back as content."""
        if tools and self._unknown_calls:
            raise RequestError(
                f"tools cannot be used, because {self._unknown_calls}. Leave them out, or start the server with "
                "--tool-call-parser: the name of a format that the model follows, or none to get calls as content."
            )
        if separate_reasoning and self._unknown_reasoning:
            raise RequestError(
                f"Reasoning cannot be told from the answer, because {self._unknown_reasoning}. To get both as content, "
                "send separate_reasoning: false, or start the server with --reasoning-parser none."
            )

    def parser(
        self, prompt: str, tools: Sequence[Tool], separate_reasoning: bool = True, constrained: bool = False
    ) -> OutputParser:
        """`constrained` says that a grammar shapes the content, which then comes through byte for byte."""
        start = self._start(prompt)
        return OutputParser(self._thinking, start, self._layouts, tools, self._special, separate_reasoning, constrained)

    def tool_grammar(self, prompt: str, tools: Sequence[Tool], required: bool, parallel: bool) -> str | None:
        """Lark source for the whole reply, or None if there is nothing to enforce."""
        if required and not self._layouts:
            raise RequestError("A tool call cannot be required, because the server has --tool-call-parser none.")
        if not tools or not self._layouts or (parallel and not required and not any(tool.strict for tool in tools)):
            return None
        lark, start = Lark(self._grammar_tokens), self._start(prompt)
        enforced = [tool if required or tool.strict else Tool(tool.name, {}) for tool in tools]
        for tool in enforced:
            if not tool.branches:
                raise RequestError(f"The parameters of the tool {tool.name} allow no object, so it cannot be called.")
        try:
            if required:
                body = calls_rule(lark, self._layouts, enforced, parallel)
            else:
                header = answer_header(lark, self._thinking, start)
                body = text_or_calls_rule(lark, self._layouts, enforced, parallel, header)
        except RecursionError:
            raise RequestError("A tool's schema is nested too deeply.") from None
        return lark.source(f"{reasoning_rule(lark, self._thinking, start, exact_gap=False)} {body}")

    def preamble(self, prompt: str) -> str | None:
        """Lark source for what comes before the content, and then `@body`. None if nothing does."""
        lark, start = Lark(self._grammar_tokens), self._start(prompt)
        reasoning = reasoning_rule(lark, self._thinking, start, exact_gap=True)
        header = answer_header(lark, self._thinking, start)
        return lark.source(f"{reasoning} {header} @body") if reasoning or header else None

    def _start(self, prompt: str) -> Start:
        return find_start(prompt, self._turn_tags, self._thinking)


def _named(flag: str, name: str, formats: Sequence[Format]) -> Format | None:
    named = {alias: each for each in formats for alias in each.names}
    if name not in ("auto", "none") and name not in named:
        raise StartupError(f"{flag} {name} is unknown. Choose from auto, none, {', '.join(sorted(named))}.")
    return named.get(name)
