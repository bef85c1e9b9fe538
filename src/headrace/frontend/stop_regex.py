"""Rewrites a `stop_regex`, so that a partial search finds every position where more text could yet make it match.

The regex module reports a partial match only where a pattern consumes past the end of the text, and not where an
assertion such as `\\b` or `(?!ab$)` looks there. So each assertion gets a probe, which reads as far and backs up.
"""

from collections.abc import Iterator
from typing import NamedTuple

import regex

# An escape, a class, a comment, a named reference, the opening of a group, or one character.
TOKEN = regex.compile(
    r"\\g<\w+>|\\[1-9][0-9]?(?![0-9])|\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\\\]])*\]"
    r"|\(\?(?:#[^)]*|P=\w+)\)|\((?:\?(?:<?[=!]|P?<\w+>|.))?|.",
    regex.DOTALL,
)
NAMED_GROUP = regex.compile(r"\(\?P?<\w+>")
REFERENCE = regex.compile(r"\\g<\w+>|\\[1-9][0-9]?|\(\?P=\w+\)")
LOOK_AHEAD, LOOK_BEHIND = ("(?=", "(?!"), ("(?<=", "(?<!")
# What each anchor may read of the text that follows it. `$` also matches before a last line break. What only looks
# back needs a probe too: after a lazy repeat, the regex module would not report that the repeat could go on.
ANCHORS = {"$": r"\n?(?s:.)", **dict.fromkeys(["^", r"\A", r"\b", r"\B", r"\Z", r"\z", r"\m", r"\M"], "(?s:.)")}


class Rewritten(NamedTuple):
    given: str
    probing: str  # with a probe before each assertion
    reading: str  # reads whatever `given` may read, and has no assertion and no group that captures


def with_probes(pattern: str) -> str:
    """It matches the same texts."""
    return _rewrite(iter(TOKEN.findall(pattern))).probing


def _rewrite(tokens: Iterator[str], behind: bool = False) -> Rewritten:
    """Takes the tokens up to the end of the group that they begin in."""
    items = []
    for token in tokens:
        if token == ")":
            break
        if token in ANCHORS:
            probe = _probe(ANCHORS[token])
            items.append(Rewritten(token, f"(?:{probe}{token})", probe))
        elif REFERENCE.fullmatch(token):
            items.append(Rewritten(token, token, "(?s:.*)"))
        elif token.startswith("(") and not token.endswith(")"):
            if behind and token in LOOK_AHEAD:
                raise ValueError("a look-ahead cannot stand inside a look-behind")
            items.append(_group(token, _rewrite(tokens, behind or token in LOOK_BEHIND)))
        else:
            items.append(Rewritten(token, token, token))
    return Rewritten(*("".join(item[field] for item in items) for field in range(3)))


def _group(opening: str, inside: Rewritten) -> Rewritten:
    given = f"{opening}{inside.given})"
    if opening in LOOK_AHEAD:
        probe = _probe(inside.reading)
    elif opening in LOOK_BEHIND:
        probe = _probe(ANCHORS["$"])
    else:
        plain = "(?:" if opening in ("(", "(?>") or NAMED_GROUP.fullmatch(opening) else opening
        return Rewritten(given, f"{opening}{inside.probing})", f"{plain}{inside.reading})")
    return Rewritten(given, f"(?:{probe}{given})", probe)


def _probe(pattern: str) -> str:
    return f"(?:(?:{pattern})(*FAIL)|)"
