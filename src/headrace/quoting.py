"""Helpers for error messages: shorten another program's error or a list of names, and suggest a close match."""

from collections.abc import Iterable
from difflib import get_close_matches

MOST_NAMES = 4


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    rest = len(ordered) - MOST_NAMES
    return ", ".join(ordered[:MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message if a known name is close to `word`, or else an empty string."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
