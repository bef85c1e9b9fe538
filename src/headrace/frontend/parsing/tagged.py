"""Calls that give each argument between tags. Strings are not quoted, so only the schema knows a value's type."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from headrace.frontend.parsing.declarations import Call, NotACall
from headrace.frontend.parsing.lark import ANYTHING, Lark, either, quoted
from headrace.frontend.parsing.reader import Reader, Reading, words
from headrace.frontend.parsing.schema import Schema, Tool, alternatives, listed_values, properties, standalone, types
from headrace.frontend.parsing.values import python_constants, to_json, typed

NAME = re.compile(r"[^\s<>]*")
KEY = re.compile(r"[^<>]*")


@dataclass(frozen=True)
class Tagged:
    """`name after_name (before_key key after_key value after_value)*`"""

    after_name: str
    before_key: str
    after_key: str
    after_value: str

    @property
    def markup(self) -> str:
        return " ".join([self.after_name, self.before_key, self.after_key, self.after_value])

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        yield from reader.skip_blanks()
        name = yield from reader.span(NAME)
        yield from reader.choose(self.after_name)
        if (yield from reader.skip_blanks()) != "<":
            raise NotACall
        call.start(name)
        while (yield from reader.choose(self.before_key)) is not None:
            key = yield from reader.span(KEY)
            yield from reader.choose(self.after_key)
            yield from self._read_value(reader, call, key.strip())
        call.close_keys()

    def rule(self, lark: Lark, tool: Tool) -> str:
        head = lark.literal(tool.name + self.after_name)
        if (listed := properties(tool)) is None:
            key = f"{lark.literal(self.before_key)} /[^<>\\s]+/ {lark.literal(self.after_key)}"
            return f"{head} ({key} {self._value(lark, {}, tool)})*"
        arguments = (
            f"({lark.literal(self.before_key + key + self.after_key)} {self._value(lark, schema, tool)})"
            + ("" if required else "?")
            for key, schema, required in listed
        )
        return " ".join([head, *arguments])

    def _read_value(self, reader: Reader, call: Call, key: str) -> Reading[None]:
        # A line break that the format puts beside a tag is markup. All other whitespace is part of the value.
        if self.after_key.endswith("\n"):
            yield from reader.accept("\n")
        endings = [self.after_value.rstrip(), self.after_value.strip()]
        allowed = call.types(key)
        if allowed == {"string"}:
            call.write_key(to_json(key))
            call.write('"')
            yield from reader.until(endings, lambda text: call.write(to_json(text)[1:-1]))
            call.write('"')
            return
        parts: list[str] = []
        yield from reader.until(endings, parts.append)
        text = "".join(parts)
        if not text.strip() and allowed and "string" not in allowed:
            if "null" not in allowed:
                return
            text = "null"
        call.write_key(to_json(key))
        call.write(to_json(typed(text, allowed)))

    def _value(self, lark: Lark, schema: Any, tool: Tool) -> str:
        allowed = types(schema, tool.parameters)
        ending = lark.literal(self.after_value)
        if allowed and "string" not in allowed:
            value = lark.json(standalone(schema, tool.parameters), tool.strict)
            # Templates that print values with Python's str() have taught models its spelling.
            return f"{either([value, *map(quoted, python_constants(schema, tool.parameters))])} {ending}"
        free = lark.text_without(words(self.after_value))
        options = [lark.up_to(lark.terminal(text), self.after_value) for text in _texts(schema, tool.parameters, free)]
        if others := sorted(allowed - {"string"}):
            narrowed = standalone(schema, tool.parameters) | {"type": others}
            options.append(f"{lark.json(narrowed, tool.strict)} {ending}")
        return either(options)


def _texts(schema: Any, root: Schema, free: str) -> Iterator[str]:
    """Terminals for the strings that the schema allows, as they look without quotes."""
    for alternative in alternatives(schema, root):
        if (values := listed_values(alternative)) is not None:
            yield from (quoted(value) for value in values if isinstance(value, str))
        elif "string" in (types(alternative, root) or {"string"}):
            limits = [free]
            if "minLength" in alternative or "maxLength" in alternative:
                limits.append(f"/(?s:.{{{alternative.get('minLength', 0)},{alternative.get('maxLength', '')}}})/")
            if isinstance(pattern := alternative.get("pattern"), str):
                limits.append(_search(pattern))
            yield " & ".join(limits)


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored. A terminal always matches whole."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern[starts : len(pattern) - ends]
    inner = re.sub(r"(\\.)|[/\n]", lambda match: match[1] or f"\\x{ord(match[0]):02X}", inner)
    return f"({'' if starts else ANYTHING} /(?:{inner})/ {'' if ends else ANYTHING})"
