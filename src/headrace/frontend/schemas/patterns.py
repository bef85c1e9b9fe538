"""Which of a schema's regular expressions llguidance can compile, and which names they match."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

# An escape, a class, the opening of a group, or one character.
TOKEN = re.compile(r"\\[pP]\{\w*\}|\\.|\[(?:\\.|[^\\\]])*+\]?|\(\?(?:<?[=!]|P=|[a-zA-Z-]*+[:)]|>)|.", re.DOTALL)
LOOKS_AROUND = re.compile(r"\\[bBkGKZ<>0-9]|\(\?(?:<?[=!]|P=|>|[a-zA-Z]*m)")  # or refers back
PREFIX = re.compile(r"(?s)(?!.*\|)\^([\w:/@-]*)(?![*?{])")
STARTS, ENDS, REPEATS = ("^", r"\A"), ("$", r"\z"), ("*", "+", "?", "{")
MATCHER_BYTES = 1 << 18  # this bounds the time to compile one, too


@dataclass
class RegexGroup:
    at_start: bool  # nothing can be matched before it
    has_start: bool = False
    has_end: bool = False


def is_regular(pattern: str) -> bool:
    """Whether it has no look-around or back-reference, and anchors only at its very ends."""
    groups = [RegexGroup(at_start=True)]
    at_start, at_end, after_anchor = True, False, False
    for token in TOKEN.findall(pattern):
        if LOOKS_AROUND.match(token) or (after_anchor and token in REPEATS):
            return False
        after_anchor = False
        if token == "|":
            at_start, at_end = groups[-1].at_start, False
        elif token == ")" and len(groups) > 1:
            group = groups.pop()
            groups[-1].has_start |= group.has_start
            groups[-1].has_end |= group.has_end
            at_start, at_end, after_anchor = False, group.has_end, group.has_start
        elif token in ENDS:
            at_end = groups[-1].has_end = True
        elif at_end or (token in STARTS and not at_start):
            return False
        elif token in STARTS:
            after_anchor = groups[-1].has_start = True
        elif not token.startswith("("):
            at_start = False
        elif not token.endswith(")"):  # which would only set flags
            groups.append(RegexGroup(at_start))
    return True


def are_disjoint(patterns: Sequence[str]) -> bool:
    """Whether they begin with different text, so that no name matches two."""
    prefixes = sorted(match[1] if (match := PREFIX.match(pattern)) else "" for pattern in patterns)
    return not any(later.startswith(earlier) for earlier, later in pairwise(prefixes))


def matcher(pattern: str) -> Callable[[str], bool] | None:
    """A search in linear time, which is safe beside other requests. None if the pattern allows none."""
    import jsonschema_rs  # few schemas need it

    options = jsonschema_rs.RegexOptions(size_limit=MATCHER_BYTES)
    try:
        return jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=options).is_valid
    except ValueError:
        return None
