"""Calls written as Python: `f(city="Oslo", days=2)`. Each argument is passed on once it is whole."""

import re
from typing import Any

from headrace.frontend.parsing.declarations import Call, NotACall
from headrace.frontend.parsing.lark import Lark, either, quoted
from headrace.frontend.parsing.reader import Reader, Reading, Sink
from headrace.frontend.parsing.schema import Tool, properties, standalone
from headrace.frontend.parsing.values import python_constants, to_json, typed

NAME = re.compile(r"[\w.-]*")
KEY = re.compile(r"""[^=,"'()\[\]{}]*""")
BETWEEN_STRINGS = re.compile(r"""[^,"'()\[\]{}]*""")


class Pythonic:
    markup = ""

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        yield from reader.skip_blanks()
        name = yield from reader.span(NAME)
        if not (yield from reader.accept("(")):
            raise NotACall
        call.start(name)
        while True:
            key = (yield from reader.span(KEY)).strip()
            named = yield from reader.accept("=")
            text = yield from _read_expression(reader)
            if named:  # JSON has no place for a positional argument
                call.write_key(to_json(key))
                call.write(to_json(_value(text.strip(), call.types(key))))
            if not (yield from reader.accept(",")):
                break
        yield from reader.accept(")")
        call.close_keys()

    def rule(self, lark: Lark, tool: Tool) -> str:
        head = quoted(f"{tool.name}(")
        if (listed := properties(tool)) is None:
            argument = lark.rule(f'/[A-Za-z_][A-Za-z0-9_]*=/ ({lark.json({}, False)} | "True" | "False" | "None")')
            return f'{head} ({argument} (", " {argument})*)? ")"'
        # From the last argument backwards: what may follow if nothing was written yet, and if something was.
        first = later = '")"'
        for key, schema, required in reversed(listed):
            value = lark.json(standalone(schema, tool.parameters), tool.strict)
            value = either([value, *map(quoted, python_constants(schema, tool.parameters))])
            argument = lark.rule(f"{quoted(f'{key}=')} {value} {later}")
            first = argument if required else lark.rule(f"{argument} | {first}")
            later = lark.rule(f'", " {argument}' if required else f'", " {argument} | {later}')
        return f"{head} {first}"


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
        elif depth == 0 and ahead in ",)]}":
            return "".join(parts)
        else:
            depth += (ahead in "([{") - (ahead in ")]}")
            parts.append((yield from reader.character()))


def _copy_string(reader: Reader, sink: Sink) -> Reading[None]:
    mark = yield from reader.peek()
    quote = (yield from reader.accept(mark, mark * 3)) or mark
    sink(quote)
    while (found := (yield from reader.until([quote, "\\"], sink))) != quote:
        sink(found + (yield from reader.character()))
    sink(quote)
