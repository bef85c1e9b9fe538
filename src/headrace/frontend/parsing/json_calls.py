"""Calls whose arguments are a JSON object, which is passed on as it arrives."""

import re
from dataclasses import dataclass
from string import hexdigits

from headrace.frontend.parsing.declarations import Call, NotACall
from headrace.frontend.parsing.lark import Lark, quoted
from headrace.frontend.parsing.reader import Reader, Reading, Sink, discard
from headrace.frontend.parsing.schema import Tool, whole_schema
from headrace.frontend.parsing.values import literal, to_json, typed

INSIDE_STRING = re.compile(r'[^"\\\x00-\x1f]*')
BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')
SCALAR = re.compile(r"[\w.+-]*")
CLOSER = {"{": "}", "[": "]"}
ARGUMENT_KEYS = ("arguments", "parameters")
CALL_ID = "[A-Za-z0-9]{1,9}"


@dataclass(frozen=True)
class Envelope:
    """`{"name": "f", "arguments": {...}}`. The keys are read in any order."""

    arguments_key: str = "arguments"
    has_id: bool = False  # the model may add an "id" of its own choosing
    markup: str = ""

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        if (yield from reader.choose("{")) is None:
            raise NotACall
        early: list[str] = []  # arguments that come before the name
        has_arguments = False
        while (yield from reader.skip_blanks()) == '"':
            key = yield from _read_string(reader)
            yield from reader.choose(":")
            first = yield from reader.skip_blanks()
            if key == "name" and first == '"' and not call.name:
                call.start((yield from _read_string(reader)))
                if early:
                    call.write("".join(early))
            elif key in ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                yield from _copy_arguments(reader, call.write if call.name else early.append)
            elif call.name or key in ("type", "id"):
                yield from _copy_value(reader, discard)
            else:
                raise NotACall
            yield from reader.choose(",")
        if not call.name:
            raise NotACall
        yield from reader.accept("}")
        if not has_arguments:
            call.write("{}")

    def rule(self, lark: Lark, tool: Tool) -> str:
        # The lexer never backs up, so a longer lexeme would shut out a JSON reply that is allowed in the call's place.
        # That reply's grammar also takes blanks for its own, so here they are optional.
        name, key = quoted(to_json(tool.name)), quoted(to_json(self.arguments_key))
        head = rf'"{{" "\"name\"" ":" " "? {name} "," " "? {key} ":" " "?'
        tail = f'/, "id": "{CALL_ID}"/? "}}"' if self.has_id else '"}"'
        return f"{head} {lark.json(whole_schema(tool), tool.strict)} {tail}"


@dataclass(frozen=True)
class Headed:
    """A head that holds `{name}` and perhaps an `{id}` of the model's choosing, and then the arguments."""

    markup: str

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        before, after = self.markup.split("{name}")
        yield from reader.choose(before)
        yield from reader.skip_blanks()
        name = yield from reader.span(re.compile(rf"[^\s<\[{{{re.escape(after[0])}]*"))
        ahead = yield from reader.find(["{", *call.layout.endings], discard)  # ids and content types tell nothing
        call.start(name)
        if ahead == "{":
            yield from _copy_value(reader, call.write)
        else:
            call.write("{}")

    def rule(self, lark: Lark, tool: Tool) -> str:
        parts = (lark.literal(part.replace("{name}", tool.name)) for part in self.markup.split("{id}"))
        return f"{f' /{CALL_ID}/ '.join(parts)} {lark.json(whole_schema(tool), tool.strict)}"


def _copy_arguments(reader: Reader, sink: Sink) -> Reading[None]:
    """Some models write the object inside a string, or null for no arguments."""
    if (yield from reader.peek()) == "{":
        yield from _copy_value(reader, sink)
        return
    parts: list[str] = []
    yield from _copy_value(reader, parts.append)
    value = typed("".join(parts), set())
    value = typed(value, set()) if isinstance(value, str) else value
    sink(to_json(value) if isinstance(value, dict) else "{}")


def _copy_value(reader: Reader, sink: Sink) -> Reading[None]:
    first = yield from reader.peek()
    if first == '"':
        yield from _copy_string(reader, sink)
    elif first in CLOSER:
        yield from _copy_container(reader, sink)
    else:
        yield from reader.stream(SCALAR, sink)


def _copy_container(reader: Reader, sink: Sink) -> Reading[None]:
    closers: list[str] = []
    while True:
        ahead = yield from reader.stream(BETWEEN_STRINGS, sink)
        if ahead == '"':
            yield from _copy_string(reader, sink)
        elif ahead in CLOSER:
            closers.append(CLOSER[ahead])
            sink((yield from reader.character()))
        else:
            # At anything else, such as the call's closing tag, the model has forgotten a bracket.
            yield from reader.accept(closers[-1])
            sink(closers.pop())
            if not closers:
                return


def _copy_string(reader: Reader, sink: Sink) -> Reading[None]:
    sink((yield from reader.character()))
    while True:
        yield from reader.stream(INSIDE_STRING, sink)
        character = yield from reader.character()
        if character == '"':
            sink(character)
            return
        if character == "\\":
            escaped = yield from reader.character()
            while escaped[0] == "u" and len(escaped) < 5 and (yield from reader.peek()) in hexdigits:
                escaped += yield from reader.character()
            # Models write \', \d and C:\users, which JSON lacks.
            is_json = len(escaped) == 5 or escaped in '"\\/bfnrt'
            sink(character + escaped if is_json else to_json(character + escaped)[1:-1])
        else:
            sink(to_json(character)[1:-1])  # a raw line break or tab


def _read_string(reader: Reader) -> Reading[str]:
    parts: list[str] = []
    yield from _copy_string(reader, parts.append)
    try:
        return str(literal("".join(parts))).encode(errors="replace").decode()
    except ValueError:
        return ""
