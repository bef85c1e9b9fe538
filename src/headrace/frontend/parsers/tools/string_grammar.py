"""Terminals for the strings that a schema allows, as they look without quotes. llguidance has only JSON's."""

import re
from collections.abc import Collection
from functools import cache

from headrace.frontend.parsers.lark import ANYTHING, either
from headrace.frontend.parsers.tools.schema import Schema
from headrace.frontend.schemas.patterns import ENDS, STARTS, TOKEN

HEX = "[0-9a-fA-F]"
LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = rf"(\d{{4}}-{DAY}|{LEAP_YEAR}-02-29)"
CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
TIME = rf"{CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{CLOCK})"
HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
LABEL = r"[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
MAILBOX = r"[\w!#$%&'*+=?^`{|}~-]+"
IN_HOST = rf"([\w.~!$&'()*+,;=-]|%{HEX}{{2}})"
IN_PATH = rf"({IN_HOST}|[:@])"
PATH = rf"(//(({IN_HOST}|:)*@)?{IN_HOST}*(:\d*)?(/{IN_PATH}*)*|/?({IN_PATH}+(/{IN_PATH}*)*)?)"


def _groups(fewest: int, most: int) -> str:
    """Of an IPv6 address."""
    return f"({HEX}{{1,4}}(:{HEX}{{1,4}}){{{max(fewest - 1, 0)},{most - 1}}}){'' if fewest else '?'}" if most else ""


FORMAT_PATTERNS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({HOURS})?|{HOURS}|\d+W)",
    "email": rf"{MAILBOX}(\.{MAILBOX})*@{LABEL}(\.{LABEL})+",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))]),
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{PATH}(\?({IN_PATH}|[/?])*)?(#({IN_PATH}|[/?])*)?",
}
FORMAT_LENGTHS = {"email": ["[^@]{1,64}@.{1,63}"], "hostname": [r"[^.]{1,63}(\.[^.]{1,63})*", ".{1,253}"]}
ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"}


def unquoted_string(schema: Schema, free: str) -> str:
    """`free` is the terminal of any text that may stand there."""
    shapes = [schema, *schema.get("allOf", ())]
    formats = [shape["format"] for shape in shapes if "format" in shape]
    limits = [_regex(FORMAT_PATTERNS[name]) for name in formats] or [free]  # no format has room for a tag
    limits += [_regex(lengths) for name in formats for lengths in FORMAT_LENGTHS.get(name, ())]
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    limits += [_search(shape["pattern"]) for shape in shapes if "pattern" in shape]
    return " & ".join(limits)


@cache
def text_without_tags(*tags: str) -> str:
    """A terminal for text with none of these tags, each of which begins with its only `<`.

    It has no negation. With one, llguidance would try every length that a schema allows before it rules out a tag.
    """
    return _regex(f"[^<]*(<{_starting_with_none([tag[1:] for tag in tags])})*")


def _starting_with_none(words: Collection[str]) -> str:
    """A pattern for text without `<` that starts with none of the words."""
    firsts = sorted({word[0] for word in words})
    options = [f"[^<{''.join(firsts)}][^<]*"]
    for first in firsts:
        rests = [word[1:] for word in words if word[0] == first]
        if all(rests):
            options.append(first + _starting_with_none(rests))
    return f"({'|'.join(options)})?"


def _search(pattern: str) -> str:
    """Each branch of a schema's pattern may match anywhere unless it is anchored. A terminal always matches whole."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in TOKEN.findall(pattern):
        depth += token.count("(") - token.count(")") if token[0] in "()" else 0
        if token == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(token)
    options = []
    for tokens in branches:
        before = "" if any(token in STARTS for token in tokens) else ANYTHING
        after = "" if any(token in ENDS for token in tokens) else ANYTHING
        inner = "".join(token for token in tokens if token not in STARTS + ENDS)
        options.append(f"{before} {_regex(inner)} {after}")
    return either(options)


def _regex(pattern: str) -> str:
    """In Lark's notation. Digits and word characters are ASCII's, as in JSON Schema."""
    escaped = re.sub(r"(?s)(\\.)|[/\n]", lambda match: match[1] or f"\\x{ord(match[0]):02X}", pattern)
    return "/(?:" + re.sub(r"(?s)\\.", lambda match: ASCII_CLASSES.get(match[0], match[0]), escaped) + ")/"
