"""A parser for llama.cpp's GBNF, whose terminals are single characters. It builds a graph of expressions."""

import re
from dataclasses import dataclass, field
from typing import Literal

LAST_CHARACTER = 0x10FFFF
TOKEN = re.compile(
    r'\s+|#.*|(?P<token>[\w-]+\s*::=|[\w-]+|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[^}]*\}|(?s:.))',
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
COUNTS = re.compile(r"\{\s*([0-9]+)\s*(?:(,)\s*([0-9]*)\s*)?\}")
NAME = re.compile(r"[\w-]+")
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(eq=False)
class Expression:
    """A rule is a choice, and all that refer to it share it, so a recursive grammar has cycles."""

    kind: Literal["character", "sequence", "choice", "repeat"]
    children: list["Expression"] = field(default_factory=list)
    ranges: tuple[tuple[int, int], ...] = ()  # of a character: its first and last code points
    fewest: int = 1  # of a repeat
    most: int | None = 1


def parse_gbnf(source: str) -> Expression:
    """Returns the rule `root`. Raises ValueError."""
    return GbnfParser(source).grammar()


class GbnfParser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._tokens = [match for match in TOKEN.finditer(source) if match["token"]]
        self._at = 0
        self._rules: dict[str, Expression] = {}

    def grammar(self) -> Expression:
        root = self._rule("root")
        while token := self._peek():
            if not token.endswith("::="):
                raise self._error("a rule, `name ::= …`,")
            self._at += 1
            self._rule(token.removesuffix("::=").rstrip()).children = self._options()
        for name, rule in self._rules.items():
            if not rule.children:
                raise ValueError(f"the rule {name} is not defined")
        return root

    def _rule(self, name: str) -> Expression:
        return self._rules.setdefault(name, Expression("choice"))

    def _peek(self) -> str:
        return self._tokens[self._at][0] if self._at < len(self._tokens) else ""

    def _error(self, expected: str) -> ValueError:
        position = self._tokens[self._at].start() if self._peek() else len(self._source)
        line = self._source.count("\n", 0, position) + 1
        return ValueError(f"{expected} was expected in line {line}, at {self._source[position : position + 20]!r}")

    def _options(self) -> list[Expression]:
        options = [self._sequence()]
        while self._peek() == "|":
            self._at += 1
            options.append(self._sequence())
        return options

    def _sequence(self) -> Expression:
        items: list[Expression] = []
        while (token := self._peek()) not in ("", "|", ")") and not token.endswith("::="):
            if items and token in REPEATS:
                items.append(Expression("repeat", [items.pop()], (), *REPEATS[token]))
            elif items and (counts := COUNTS.fullmatch(token)):
                fewest, most = counts[1], counts[3] if counts[2] else counts[1]
                items.append(Expression("repeat", [items.pop()], (), int(fewest), int(most) if most else None))
            else:
                items.append(self._item(token))
            self._at += 1
        return items[0] if len(items) == 1 else Expression("sequence", items)

    def _item(self, token: str) -> Expression:
        """Leaves the item's last token unread."""
        if token == "(":
            self._at += 1
            group = Expression("choice", self._options())
            if self._peek() != ")":
                raise self._error("`)`")
            return group
        if token == ".":
            return Expression("character", ranges=((0, LAST_CHARACTER),))
        if len(token) > 1 and token[0] == '"':
            codes = map(_code, CHARACTER.findall(token[1:-1]))
            return Expression("sequence", [Expression("character", ranges=((code, code),)) for code in codes])
        if len(token) > 1 and token[0] == "[":
            return Expression("character", ranges=_ranges(token[1:-1]))
        if NAME.fullmatch(token):
            return self._rule(token)
        raise self._error("a string, a class, a group or a rule's name")


def _code(character: str) -> int:
    if len(character) == 1:
        return ord(character)
    if len(character) > 2:
        return int(character[2:], 16)
    if character[1].isalnum() and character[1] not in ESCAPES:
        raise ValueError(f"{character} is not an escape")
    return ord(ESCAPES.get(character[1], character[1]))


def _ranges(members: str) -> tuple[tuple[int, int], ...]:
    characters = CHARACTER.findall(members.removeprefix("^"))
    ranges, at = [], 0
    while at < len(characters):
        last = at + 2 if at + 2 < len(characters) and characters[at + 1] == "-" else at
        ranges.append((_code(characters[at]), _code(characters[last])))
        at = last + 1
    if any(low > high for low, high in ranges):
        raise ValueError(f"a range in [{members}] runs backwards")
    if members.startswith("^"):
        excluded, ranges, start = sorted(ranges), [], 0
        for low, high in [*excluded, (LAST_CHARACTER + 1, 0)]:
            if start < low:
                ranges.append((start, low - 1))
            start = max(start, high + 1)
    if not ranges:
        raise ValueError(f"no character matches [{members}]")
    return tuple(ranges)
