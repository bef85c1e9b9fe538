"""XML-style tool calls, with each argument between tags. Strings are unquoted, so the schema gives the types."""

import re
from dataclasses import dataclass
from typing import Any

from headrace.frontend.parsers.declarations import Call, NotACall
from headrace.frontend.parsers.lark import Lark, either, quoted
from headrace.frontend.parsers.reader import END, Reader, Reading, Sink, words
from headrace.frontend.parsers.tools.argument_grammar import ArgumentSyntax, arguments_rule
from headrace.frontend.parsers.tools.json_call import copy_arguments
from headrace.frontend.parsers.tools.json_repair import CLOSER, repaired
from headrace.frontend.parsers.tools.schema import Tool, alternatives, declared_types, type_of, types
from headrace.frontend.parsers.tools.string_grammar import text_without_tags, unquoted_string
from headrace.frontend.parsers.tools.values import JSON_CONSTANTS, python_constants, to_json, typed

NAME = re.compile(r"[^\s<>{]*")
KEY = re.compile(r"[^<>\n]*")
ANY_KEY = r"""/[^<>\s"']+/"""
NO_OPENING_BRACKET = r"/(?s:\s*([^\s\[{(].*)?)/"
WORD = re.compile(r"[\w.-]*")


@dataclass(frozen=True)
class XmlCall:
    """`name after_name (before_key key after_key value after_value)*`"""

    after_name: str
    before_key: str
    after_key: str
    after_value: str
    after_call: tuple[str, ...]  # the tags from the end of a call to the name of the next

    @property
    def markup(self) -> str:
        return " ".join([self.after_name, self.before_key, self.after_key, self.after_value])

    @property
    def _key_openings(self) -> tuple[str, str]:
        """Models that have seen much XML write `<parameter name="key">` too."""
        return self.before_key, self.before_key.replace("=", " name=")

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        yield from reader.skip_blanks()
        name = (yield from reader.span(NAME)).strip("\"'")
        yield from reader.choose(self.after_name)
        key = yield from self._read_key(reader)
        if key is None:
            ahead = yield from reader.skip_blanks()
            if ahead not in ("<", "{", END):
                raise NotACall
            call.start(name)
            if ahead == "{":
                yield from copy_arguments(reader, call.write, call)
            else:
                call.close_keys()
            return
        if not key:
            name, key = _split_name(name, call)
        call.start(name)
        while key is not None:
            yield from self._read_value(reader, call, key)
            key = yield from self._read_key(reader)
        call.close_keys()

    def rule(self, lark: Lark, tool: Tool) -> str:
        def value(schema: Any) -> str:
            return f"{lark.literal(self.after_key)} {self._value_rule(lark, schema, tool)}"

        syntax = ArgumentSyntax(str, ANY_KEY, value, before_key=lark.literal(self.before_key))
        return f"{lark.literal(tool.name + self.after_name)} {arguments_rule(lark, tool, syntax)}"

    def _read_key(self, reader: Reader) -> Reading[str | None]:
        """Reads from one value up to the next, if there is one. Any tag on the way may be doubled or left out."""
        yield from _skip_all(reader, self.after_value.strip())
        *closings, last = words(self.after_key)
        opened = yield from _skip_all(reader, *self._key_openings)
        if not opened and not (yield from reader.look_ahead(_word_before(reader, words(self.after_key)[0]))):
            return None
        key = yield from reader.span(KEY)
        yield from _skip_all(reader, *closings)
        yield from reader.accept(last)
        return key.strip().strip("\"'")

    def _read_value(self, reader: Reader, call: Call, key: str) -> Reading[None]:
        allowed = call.types(key)
        if allowed == {"string"}:
            call.write_key(to_json(key))
            call.write('"')
            yield from self._copy_text(reader, call, lambda text: call.write(to_json(text)[1:-1]))
            call.write('"')
            return
        parts: list[str] = []
        yield from self._copy_text(reader, call, parts.append)
        text = "".join(parts)
        if not text.strip() and allowed and "string" not in allowed:
            if "null" not in allowed:
                return
            text = "null"
        call.write_key(to_json(key))
        value = typed(text, allowed)
        if value is text and allowed and "string" not in allowed and text.lstrip()[:1] in CLOSER:
            call.write(repaired(text))
        else:
            call.write(to_json(value))

    def _copy_text(self, reader: Reader, call: Call, sink: Sink) -> Reading[None]:
        """Copies a value. A line break that the format puts beside a tag is markup, and all other whitespace is not."""
        if self.after_key.endswith("\n"):
            yield from reader.accept("\n")
        markers = [self.after_value.rstrip(), self.after_value.strip()]
        for tag in (self.before_key, *(tag for tag in self.after_call if tag.startswith("</"))):
            markers += [tag, "\n" + tag] if self.after_value.endswith("\n") else [tag]
        while (marker := (yield from reader.find(markers, sink))) not in (markers[0], END):
            if (yield from reader.look_ahead(self._ends_value(reader, call, marker))):
                return
            yield from reader.accept(marker)
            sink(marker)

    def _ends_value(self, reader: Reader, call: Call, marker: str) -> Reading[bool]:
        """A tag that is out of place may be the value's own text. It is markup if the call goes on from it."""
        yield from reader.accept(marker)
        if marker.strip() == self.before_key:
            key = yield from reader.span(KEY)
            if not (yield from reader.peek_option(words(self.after_key)[0])):
                return False
            return marker.startswith("\n") or not self.after_value.endswith("\n") or key in call.declared
        in_order = [self.after_value.strip(), *self._key_openings, *self.after_call]
        later = in_order[in_order.index(marker.strip()) + 1 :]
        if (yield from reader.skip_blanks()) == END:
            return True
        following = yield from reader.peek_option(*later)
        if following == self.after_call[0]:  # XML may have these two tags in a row
            return (yield from self._ends_value(reader, call, following))
        return following is not None

    def _value_rule(self, lark: Lark, schema: Any, tool: Tool) -> str:
        root = tool.schema
        # Without these, nothing in a text looks to the parser like the end of the value.
        free = lark.terminal(text_without_tags(self.after_value.strip(), self.before_key, *self.after_call[1:]))
        if tool.strict and types(schema, root) & {"array", "object"}:
            free = f"{free} & {NO_OPENING_BRACKET}"  # or the parser would take a string for one of those
        # Templates that print values with Python's str() have taught models its syntax.
        texts = [quoted(constant) for constant in python_constants(schema, root)]
        options = []
        for alternative in alternatives(schema, root):
            allowed = types(alternative, root) or {"string"}
            if (values := alternative.get("enum")) is not None:
                texts += [quoted(value if isinstance(value, str) else to_json(value)) for value in values]
                continue
            if "string" in allowed:
                texts.append(unquoted_string(alternative, free))
            texts += [quoted(name) for name, value in JSON_CONSTANTS.items() if type_of(value) in allowed]
            if others := [name for name in declared_types(alternative) if name not in ("string", "boolean", "null")]:
                narrowed = lark.json_part(alternative | {"type": others}, root)
                options.append(f"{narrowed} {lark.literal(self.after_value)}")
        if texts:
            options.append(lark.up_to(lark.terminal(either(texts)), self.after_value))
        return either(options)


def _skip_all(reader: Reader, *tags: str) -> Reading[bool]:
    """Reads blanks and these tags. Returns whether there was a tag."""
    found = False
    yield from reader.skip_blanks()
    while (yield from reader.accept(*tags)):
        found = True
        yield from reader.skip_blanks()
    return found


def _word_before(reader: Reader, tag: str) -> Reading[bool]:
    yield from reader.span(WORD)
    return (yield from reader.peek_option(tag)) is not None


def _split_name(joined: str, call: Call) -> tuple[str, str]:
    """Without the tag between them, a name and its first key run together."""
    for name, tool in call.tools.items():
        if joined.startswith(name) and joined.removeprefix(name) in tool.argument_names:
            return name, joined.removeprefix(name)
    return joined, ""
