"""Pythonic tool calls: `f(city="Oslo", days=2)`. Each argument is streamed once it is complete."""

import re
from typing import Any

from headrace.frontend.parsers.declarations import Call, NotACall
from headrace.frontend.parsers.lark import Lark, either, quoted
from headrace.frontend.parsers.reader import BLANKS, END, Reader, Reading, Sink
from headrace.frontend.parsers.tools.argument_grammar import ArgumentSyntax, arguments_rule
from headrace.frontend.parsers.tools.schema import Tool
from headrace.frontend.parsers.tools.values import python_constants, to_json, typed

NAME = re.compile(r"[\w.-]*")
KEY = re.compile(r"""[^=,"'()\[\]{}]*""")
BETWEEN_STRINGS = re.compile(r"""[^,"'()\[\]{}]*""")


class PythonicCall:
    markup = ""

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        yield from reader.skip_blanks()
        name = yield from reader.span(NAME)
        if not (yield from reader.accept("(")):
            raise NotACall
        call.start(name)
        by_position = iter(call.declared)
        while True:
            key = yield from reader.span(KEY)
            if (yield from reader.accept("=")):
                _write_argument(call, key.strip(), (yield from _read_expression(reader)))
            elif (text := key + (yield from _read_expression(reader))).strip():
                _write_positional(call, next(by_position, None), text)
            if not (yield from reader.accept(",")):
                break
        yield from reader.accept(")")
        call.close_keys()

    def rule(self, lark: Lark, tool: Tool) -> str:
        def value(schema: Any) -> str:
            return either([lark.json_part(schema, tool.schema), *map(quoted, python_constants(schema, tool.schema))])

        syntax = ArgumentSyntax("{}=".format, "/[A-Za-z_][A-Za-z0-9_]*=/", value, separator='", "')
        return f'{quoted(f"{tool.name}(")} {arguments_rule(lark, tool, syntax)} ")"'


def _write_argument(call: Call, key: str, text: str) -> None:
    call.write_key(to_json(key))
    call.write(to_json(_value(text.strip(), call.types(key))))


def _write_positional(call: Call, key: str | None, text: str) -> None:
    """It is the argument that the tool declares in that place, or else an object of all the arguments."""
    value = typed(text.strip().removeprefix("**"), set())
    if isinstance(value, dict) and (key is None or "object" not in call.types(key)):
        for name, each in value.items():
            call.write_key(to_json(str(name)))
            call.write(to_json(each))
    elif key is not None:
        _write_argument(call, key, text)


def _value(text: str, types: set[str]) -> Any:
    """Some templates quote every value and some none, and models follow them."""
    value = typed(text, set())
    if not isinstance(value, str):
        return typed(text, types)
    return typed(value, types) if types and "string" not in types else value


def _read_expression(reader: Reader) -> Reading[str]:
    parts: list[str] = []
    depth = 0
    while True:
        ahead = yield from reader.stream(BETWEEN_STRINGS, parts.append)
        if ahead in "\"'":
            yield from _copy_string(reader, parts.append)
        elif ahead == END or (depth == 0 and ahead in ",)]}"):
            return "".join(parts)
        else:
            depth += (ahead in "([{") - (ahead in ")]}")
            parts.append((yield from reader.character()))


def _copy_string(reader: Reader, sink: Sink) -> Reading[None]:
    """Escapes what Python would refuse: a raw line break, and a quote after which no call could go on."""
    mark = yield from reader.peek()
    quote = (yield from reader.accept(mark, mark * 3)) or mark
    sink(quote)
    while (found := (yield from reader.until([quote, "\\", "\n"], sink))) != END:
        if found == "\n":
            sink("\\n")
        elif found == "\\":
            sink(found + (yield from reader.character()).replace(END, found))
        else:
            blanks = yield from reader.span(BLANKS)
            if (yield from reader.peek()) in (*",:)]}", END):
                break
            sink(f"\\{mark}" * len(quote) + blanks.replace("\n", "\\n"))
    sink(quote)
