"""Streaming JSON repair. The output is always valid, and valid JSON keeps its value."""

import re
from collections.abc import Sequence
from string import hexdigits

from headrace.frontend.parsers.reader import BLANKS, END, Reader, Reading, Sink, discard
from headrace.frontend.parsers.tools.values import literal, to_json

QUOTES = ('"', "'")
CLOSER = {"{": "}", "[": "]"}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
COMMENT = re.compile(r"\s(?://|#)")
NOT_JSON_BLANK = re.compile(r"[^ \t\r\n]")

INSIDE_STRING = re.compile(r"""[^"'\\}\x00-\x1f]*""")
AFTER_BRACE = re.compile(r"[}\]\s]*")
BETWEEN_ITEMS = re.compile(r"[\s,]*")
AFTER_KEY = re.compile(r"[\s:=]*")
UNQUOTED_KEY = re.compile(r"""[^\s:=,{}\[\]<`"']*""")
UNQUOTED_VALUE = re.compile(r'[^,}\[\]<`"\n]*')
REST_OF_LINE = re.compile(r"[^\n]*")


def copy_value(reader: Reader, sink: Sink, tags: Sequence[str]) -> Reading[None]:
    """`tags` are the markup around the value. If one comes early, the model has forgotten to close something."""
    closers: list[str] = []
    while True:
        ahead = yield from reader.peek()
        is_first = ahead in CLOSER and not (yield from reader.peek_option(*tags))
        if is_first:
            closers.append(CLOSER[ahead])
            sink((yield from reader.character()))
        elif ahead in QUOTES:
            yield from _copy_string(reader, sink, tags)
        else:
            sink((yield from _read_unquoted(reader)))
        if not (yield from _copy_up_to_item(reader, sink, tags, closers, is_first)):
            return
        if closers[-1] == "}":
            sink(to_json((yield from read_key(reader))))
            sink(":" + _blanks((yield from reader.span(AFTER_KEY))))


def read_key(reader: Reader) -> Reading[str]:
    """A key or a name, which ends at its first closing quote."""
    if (yield from reader.peek()) not in QUOTES:
        return (yield from reader.span(UNQUOTED_KEY))
    quote = yield from reader.character()
    parts: list[str] = []
    yield from _copy_up_to_quote(reader, parts.append, quote, ())
    return str(literal(f'"{"".join(parts)}"'))


def repaired(text: str) -> str:
    """The first value in a text that is whole."""
    reader = Reader()
    reader.feed(text.strip())
    reader.close()
    parts: list[str] = []
    next(copy_value(reader, parts.append, ()), None)
    return "".join(parts)


def _copy_up_to_item(
    reader: Reader, sink: Sink, tags: Sequence[str], closers: list[str], is_first: bool
) -> Reading[bool]:
    """Copies closing brackets, and the comma before the next item. Returns False once nothing is open."""
    while closers:
        blanks = _blanks((yield from reader.span(BETWEEN_ITEMS)))
        ahead = yield from reader.peek()
        in_place_of_key = closers[-1] == "}" and ahead in CLOSER
        if (yield from reader.accept("//", "#")):
            yield from reader.stream(REST_OF_LINE, discard)
        elif (ahead in "}]" and ahead not in closers) or (in_place_of_key and is_first):
            yield from reader.character()  # a bracket too many
        elif ahead in "}]<`" or ahead == END or in_place_of_key or (yield from reader.peek_option(*tags)):
            yield from reader.accept(closers[-1])
            sink(blanks + closers.pop())
            is_first = False
        else:
            sink(blanks if is_first else "," + blanks)
            return True
    return False


def _read_unquoted(reader: Reader) -> Reading[str]:
    """JSON for a number, a constant in Python's syntax too, or else a string without its quotes."""
    text, *comment = COMMENT.split((yield from reader.span(UNQUOTED_VALUE)))
    if comment:
        yield from reader.stream(REST_OF_LINE, discard)
    text = text.strip() or "null"
    if NUMBER.fullmatch(text):
        return text
    try:
        return to_json(literal(text))
    except ValueError:
        return to_json(text)


def _copy_string(reader: Reader, sink: Sink, tags: Sequence[str]) -> Reading[None]:
    """A quote ends the string only if JSON can go on from there. Others are quotes that lack their backslash."""
    quote = yield from reader.character()
    sink('"')
    in_quotation = False
    while (yield from _copy_up_to_quote(reader, sink, quote, tags)):
        if in_quotation:  # as at the second quote of `print("a", "b")`
            sink(_escaped(quote))
            in_quotation = False
            continue
        blanks = yield from reader.span(BLANKS)
        ahead = yield from reader.peek()
        lacks_comma = bool(blanks) and ahead in (quote, "/", "#")
        if ahead in ",}]" or ahead == END or lacks_comma or (yield from reader.peek_option(*tags)):
            sink('"' + _blanks(blanks))
            return
        sink(_escaped(quote + blanks))
        in_quotation = quote == '"' and not blanks  # a single one is more often an apostrophe
    sink('"')


def _copy_up_to_quote(reader: Reader, sink: Sink, quote: str, tags: Sequence[str]) -> Reading[bool]:
    """Reads the quote too, and returns False if the reply ends first."""
    while True:
        yield from reader.stream(INSIDE_STRING, sink)
        character = yield from reader.character()
        if character in (quote, END):
            return character == quote
        if character == "\\":
            sink((yield from _read_escape(reader)))
        elif character == "}":
            # If only brackets and tags are left of the reply, the closing quote was forgotten before them.
            held = [character, (yield from reader.span(AFTER_BRACE))]
            while tag := (yield from reader.accept(*tags)):
                held += [tag, (yield from reader.span(BLANKS))]
            if (yield from reader.peek()) != END:
                sink(_escaped("".join(held)))
        else:
            sink(_escaped(character))  # the other kind of quote, or a raw line break


def _read_escape(reader: Reader) -> Reading[str]:
    """JSON for what follows a backslash. Models write \\', \\d and C:\\users, which JSON lacks."""
    escaped = yield from reader.character()
    if escaped == END:
        return _escaped("\\")
    while escaped[0] == "u" and len(escaped) < 5 and (yield from reader.peek()) in hexdigits:
        escaped += yield from reader.character()
    if len(escaped) == 5 or escaped in '"\\/bfnrt':
        return "\\" + escaped
    return escaped if escaped == "'" else _escaped("\\" + escaped)


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]


def _blanks(text: str) -> str:
    return NOT_JSON_BLANK.sub("", text)
