"""How our messages quote what could run long: another program's error, and a list of names."""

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
    """A sentence to append, if any of them is close."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
