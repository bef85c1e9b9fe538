"""Tool calls whose arguments are a JSON object, which is streamed as it arrives."""

import re
from dataclasses import dataclass
from typing import Any

from headrace.contract.sampling import JSON_WHITESPACE
from headrace.frontend.parsers.declarations import Call, NotACall
from headrace.frontend.parsers.lark import Lark, quoted
from headrace.frontend.parsers.reader import END, Reader, Reading, Sink, discard
from headrace.frontend.parsers.tools.argument_grammar import ArgumentSyntax, arguments_rule
from headrace.frontend.parsers.tools.json_repair import QUOTES, copy_value, read_key, repaired
from headrace.frontend.parsers.tools.schema import Tool
from headrace.frontend.parsers.tools.values import to_json, typed

BEFORE_NAME = re.compile(r"[\s,{]*")  # Qwen2.5's prompt shows doubled braces, and OpenAI's calls are nested
BEFORE_KEY = re.compile(r"[\s,]*")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
ANY_KEY = r'/"[^"\\\x00-\x1f]*"/'
CALL_ID = "[A-Za-z0-9]{1,9}"


@dataclass(frozen=True)
class JsonCall:
    """`{"name": "f", "arguments": {...}}`. The keys are read in any order."""

    arguments_key: str = "arguments"
    has_id: bool = False  # the model may add an "id" of its own choosing
    markup: str = ""

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        if (yield from reader.choose("{")) is None:
            raise NotACall
        early: list[str] = []  # arguments that come before the name
        beside: list[str] = []  # arguments that stand beside the name, with no object of their own
        has_arguments = False
        while (key := (yield from _read_call_key(reader, call))) is not None:
            first = yield from reader.skip_blanks()
            if key in ("name", "function") and not call.name:
                if first in QUOTES:
                    call.start((yield from read_key(reader)).encode(errors="replace").decode())
                    call.write("".join(early))
            elif key in ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                yield from copy_arguments(reader, call.write if call.name else early.append, call)
            elif call.name or key in ("type", "id"):
                value: list[str] = []
                yield from copy_value(reader, value.append, call.layout.tags)
                if key in call.declared:
                    beside.append(f"{to_json(key)}: {''.join(value)}")
            else:
                raise NotACall
        if not call.name:
            raise NotACall
        if not has_arguments:
            call.write("{" + ", ".join(beside) + "}")

    def rule(self, lark: Lark, tool: Tool) -> str:
        # The lexer never backs up, so a longer lexeme would shut out a JSON reply that is allowed in the call's place.
        # That reply's grammar also takes blanks for its own, so here they are optional.
        name, key = quoted(to_json(tool.name)), quoted(to_json(self.arguments_key))
        head = rf'"{{" "\"name\"" ":" " "? {name} "," " "? {key} ":" " "?'
        tail = f'/, "id": "{CALL_ID}"/? "}}"' if self.has_id else '"}"'
        return f"{head} {_object_rule(lark, tool)} {tail}"


@dataclass(frozen=True)
class NamedJsonCall:
    """A head that holds `{name}` and perhaps an `{id}` of the model's choosing, and then the arguments."""

    markup: str

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        before, after = self.markup.split("{name}")
        yield from reader.choose(before)
        yield from reader.skip_blanks()
        name = yield from reader.span(re.compile(rf"[^\s<\[{{{re.escape(after[0])}]*"))
        # Ids and content types tell nothing.
        ahead = yield from reader.find(["{", '"{', *call.layout.endings], discard)
        if ahead == END or ahead in call.layout.endings:
            call.start(name)
            call.write("{}")
        elif name.isdigit() and name not in call.tools:  # Kimi K2 may write only the call's number
            parts: list[str] = []
            yield from copy_arguments(reader, parts.append, call)
            call.start(_only_tool_that_takes("".join(parts), call) or name)
            call.write("".join(parts))
        else:
            call.start(name)
            yield from copy_arguments(reader, call.write, call)

    def rule(self, lark: Lark, tool: Tool) -> str:
        parts = (lark.literal(part.replace("{name}", tool.name)) for part in self.markup.split("{id}"))
        return f"{f' /{CALL_ID}/ '.join(parts)} {_object_rule(lark, tool)}"


def copy_arguments(reader: Reader, sink: Sink, call: Call) -> Reading[None]:
    """Some models write the object inside a string, or null for no arguments."""
    if (yield from reader.skip_blanks()) == "{":
        yield from copy_value(reader, sink, call.layout.tags)
        return
    parts: list[str] = []
    yield from copy_value(reader, parts.append, call.layout.tags)
    value = typed("".join(parts), set())
    if isinstance(value, str) and value.lstrip().startswith("{"):
        sink(repaired(value.encode(errors="backslashreplace").decode()))
    else:
        sink("{}")


def _object_rule(lark: Lark, tool: Tool) -> str:
    """llguidance enforces more of an object than `arguments_rule` does, but only in the schema's order."""
    if tool.strict or len(tool.argument_names) < 2:
        return lark.json_part(tool.schema, tool.schema)
    blanks = f"{lark.terminal(f'/{JSON_WHITESPACE}/')}?"

    def value(schema: Any) -> str:
        return f'{blanks} ":" {blanks} {lark.json_part(schema, tool.schema)}'

    syntax = ArgumentSyntax(to_json, ANY_KEY, value, separator=f'{blanks} "," {blanks}')
    return f'"{{" {blanks} {arguments_rule(lark, tool, syntax)} {blanks} "}}"'


def _read_call_key(reader: Reader, call: Call) -> Reading[str | None]:
    if (yield from reader.stream(BEFORE_KEY if call.name else BEFORE_NAME, discard)) in QUOTES:
        key: str | None = yield from read_key(reader)
    else:
        key = yield from reader.accept("name", *ARGUMENT_KEYS)
    if key is not None:
        yield from reader.choose(":")
    return key


def _only_tool_that_takes(arguments: str, call: Call) -> str | None:
    keys = set(typed(arguments, set()))
    fitting = [name for name, tool in call.tools.items() if keys.issubset(tool.argument_names)]
    return fitting[0] if len(fitting) == 1 else None
