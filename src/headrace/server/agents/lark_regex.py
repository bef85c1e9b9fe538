"""Turns a custom tool's Lark grammar into one regular expression.

A model writes the tool's input inside a call, often as a JSON string. A schema's `pattern` can be enforced there, in
every format. A grammar cannot: its lexer would have to back up in the middle of an escape.
"""

import json
import re
from collections import deque

from headrace.frontend.limits import Allowance

STRING = r'"(?:\\.|[^"\\\n])*+"'
TOKEN = re.compile(
    rf"""
    (?P<blank>\s+ | (?://|\#).* | ->\s*\w+)
    | (?P<imports>%import\s+common(?:\.\w+(?:[ ]*->[ ]*\w+)? | \s*\([\w\s,]*\)))
    | (?P<ignore>%ignore\b)
    | (?P<head>[?!]?\w++(?:\.-?\d+)?[ \t]*:)
    | (?P<name>\w+)
    | (?P<range>{STRING}[ ]*\.\.[ ]*{STRING})
    | (?P<string>{STRING}i?)
    | (?P<regex>/(?:\\.|[^/\\\n])++/[isu]*)
    | (?P<repeat>[?*+] | \{{\d+(?:,[ ]*\d*)?\}} | ~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?)
    | (?P<mark>[|()\[\]])
    """,
    re.VERBOSE,
)
NAME = re.compile(r"\w+")
METACHARACTER = re.compile(r"[\\.+*?()|\[\]{}^$-]")
BRACKETS = {"(": ")", "[": "]"}

DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
EXPONENT = "[eE][+-]?[0-9]+"
FLOAT = f"(?:[0-9]+{EXPONENT}|{DECIMAL}(?:{EXPONENT})?)"
COMMON = {  # the terminals of `%import common`
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": DECIMAL,
    "FLOAT": FLOAT,
    "SIGNED_FLOAT": f"[+-]?{FLOAT}",
    "NUMBER": f"{FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}

Tokens = deque[re.Match[str]]


def lark_to_regex(source: str, size: Allowance) -> str:
    """`size` is charged for each copy of a rule. Raises ValueError."""
    try:
        return Grammar(source, size).pattern_of("start")
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class Grammar:
    def __init__(self, source: str, size: Allowance) -> None:
        self._size = size
        self._bodies: dict[str, Tokens] = {}
        self._patterns: dict[str, str | None] = {}  # None while a rule is being read
        self._gap = ""  # what may come before each terminal of a rule
        if ignored := [self._whole(body, gap="") for body in self._read_statements(source)]:
            self._gap = f"(?:{'|'.join(ignored)})*"

    def pattern_of(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise ValueError(f"{name} is not defined")
            self._patterns[name] = None
            self._patterns[name] = self._whole(self._bodies[name], "" if name.isupper() else self._gap)
        pattern = self._patterns[name]
        if pattern is None:
            raise ValueError(f"the rule {name} is recursive. Write it with * or +")
        self._size.spend(len(pattern))
        return pattern

    def _read_statements(self, source: str) -> list[Tokens]:
        """Returns the body of each `%ignore`."""
        ignored: list[Tokens] = []
        body: Tokens | None = None
        position = 0
        while position < len(source):
            token = TOKEN.match(source, position)
            if token is None:
                raise ValueError(f"{source[position : position + 20]!r} is not supported")
            position = token.end()
            if token["head"]:
                body = self._bodies[NAME.findall(token[0])[0]] = deque()
            elif token["ignore"]:
                body = deque()
                ignored.append(body)
            elif token["imports"]:
                body = None
                self._import(token[0])
            elif not token["blank"]:
                if body is None:
                    raise ValueError(f"{token[0]!r:.20} stands outside of any rule")
                body.append(token)
        return ignored

    def _import(self, statement: str) -> None:
        imported, _, alias = statement.partition("->")
        for name in NAME.findall(imported.partition("common")[2]):
            if name not in COMMON:
                raise ValueError(f"common.{name} is not supported")
            self._patterns[alias.strip() or name] = COMMON[name]

    def _whole(self, tokens: Tokens, gap: str) -> str:
        pattern = self._options(tokens, gap)
        if tokens:
            raise ValueError(f"a {tokens[0][0]} closes nothing")
        return pattern

    def _options(self, tokens: Tokens, gap: str) -> str:
        """Takes the tokens up to a closing bracket."""
        parts = []
        while tokens and tokens[0][0] not in BRACKETS.values():
            token = tokens.popleft()
            if token[0] == "|":
                parts.append("|")
                continue
            item = self._item(token, tokens, gap)
            repeat = _repeat(tokens.popleft()[0]) if tokens and tokens[0]["repeat"] else ""
            parts.append(f"(?:{item}){repeat}")
        return "".join(parts)

    def _item(self, token: re.Match[str], rest: Tokens, gap: str) -> str:
        text = token[0]
        if text in BRACKETS:
            inside = self._options(rest, gap)
            if not rest or rest.popleft()[0] != BRACKETS[text]:
                raise ValueError(f"a {text} is not closed")
            return inside if text == "(" else f"(?:{inside})?"
        if token["name"] and not text.isupper():
            return self.pattern_of(text)
        terminal = self.pattern_of(text) if token["name"] else _literal(token)
        self._size.spend(len(gap))
        return f"{gap}(?:{terminal})" if gap else terminal


def _literal(token: re.Match[str]) -> str:
    text = token[0]
    if token["regex"]:
        pattern, _, flags = text[1:].rpartition("/")
        return f"(?{flags}:{pattern})"
    if token["range"]:
        first, last = map(_escaped, re.findall(STRING, text))
        return f"[{first}-{last}]"
    if token["string"]:
        return f"(?i:{_escaped(text[:-1])})" if text.endswith("i") else _escaped(text)
    raise ValueError(f"a {text} repeats nothing")


def _escaped(string: str) -> str:
    """A pattern for the text of a string in quotes. Its escapes are JSON's, and `\\xNN`."""
    as_json = re.sub(r"\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], string)
    return METACHARACTER.sub(r"\\\g<0>", json.loads(as_json, strict=False))


def _repeat(text: str) -> str:
    text = text.replace(" ", "")
    return "{" + text[1:].replace("..", ",") + "}" if text.startswith("~") else text
