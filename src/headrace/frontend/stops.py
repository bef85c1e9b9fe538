"""Finds stop strings and stop patterns in text that is still growing."""

import math
import time
from collections.abc import Sequence

import regex

from headrace.contract.errors import RequestError
from headrace.frontend.detokenizer import start_of_partial_match

LOOK_BEHIND = 256  # characters of the text already passed on that a pattern may look back at
MOST_REPEATS = 10_000  # counted repeats are unrolled when a pattern is compiled
# Patterns run on the thread that serves everyone. Each request starts with some processor time, and earns more.
FIRST_SECONDS = 0.1
SECONDS_PER_TOKEN = 0.001
# These can fail only because the text ends, and the regex module does not call that a partial match.
UNDECIDED_AT_END = regex.compile(r"\\[bB]|\(\?<?!")


def compile_stop_regex(source: str) -> regex.Pattern[str]:
    repeats = regex.findall(r"(\)?)\{([0-9]{1,9})", source)  # only those of a group can hold others
    of_groups = math.prod(max(1, int(count)) for group, count in repeats if group)
    if of_groups * max([1, *(int(count) for group, count in repeats if not group)]) > MOST_REPEATS:
        raise RequestError(f"stop_regex: the counts of its repeats multiply to more than {MOST_REPEATS}.")
    try:
        pattern = regex.compile(source, cache_pattern=False)
        matches_nothing = pattern.search("", timeout=FIRST_SECONDS)
    except Exception as error:  # besides its own error, the parser lets ValueError, RecursionError and others out
        raise RequestError(f"stop_regex is not valid: {error}") from None
    if matches_nothing or pattern.flags & (regex.REVERSE | regex.VERBOSE):
        raise RequestError("stop_regex must not match empty text, nor be reversed or verbose.")
    return pattern


class StopScanner:
    """Passes text on up to the first stop, holding back whatever could be the start of one."""

    def __init__(self, stops: Sequence[str], patterns: Sequence[regex.Pattern[str]], keep_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._patterns = patterns
        self._undecided = [pattern for pattern in patterns if UNDECIDED_AT_END.search(pattern.pattern)]
        self._keep_stop = keep_stop
        self._passed = ""
        self._held = ""
        self._seconds = FIRST_SECONDS

    def would_match(self, text: str) -> bool:
        return bool(self._matches(self._held + text))

    def push(self, text: str) -> str:
        if not (self._stops or self._patterns):
            return text
        self._seconds = min(FIRST_SECONDS, self._seconds + SECONDS_PER_TOKEN)
        text = self._held + text
        if matches := self._matches(text):
            start, end = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        starts = [start for start, _ in self._search(self._patterns, text, partial=True)]
        if self._undecided:
            sure = text.removesuffix("\n")[:-1]  # `$` also matches before a last line break
            starts += [len(sure), *(start for start, _ in self._search(self._undecided, sure, partial=True))]
        safe = min(starts + [start_of_partial_match(text, stop) for stop in self._stops], default=len(text))
        self._passed = (self._passed + text[:safe])[-LOOK_BEHIND:]
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _matches(self, text: str) -> list[tuple[int, int]]:
        """Of the strings, only the first to be complete: where one lies in another, tokens must not decide."""
        spans = [(start, start + len(stop)) for stop in self._stops if (start := text.find(stop)) >= 0]
        return sorted(spans, key=lambda span: span[::-1])[:1] + self._search(self._patterns, text, partial=False)

    def _search(self, patterns: Sequence[regex.Pattern[str]], text: str, partial: bool) -> list[tuple[int, int]]:
        spans = []
        known = len(self._passed)
        for pattern in patterns:
            started = time.thread_time()
            try:
                match = pattern.search(self._passed + text, known, partial=partial, timeout=FIRST_SECONDS)
            except TimeoutError:
                match, self._seconds = None, 0.0
            self._seconds -= time.thread_time() - started
            if self._seconds <= 0:
                raise RequestError("stop_regex takes too long to match. Try one that backtracks less.")
            if match:
                spans.append((match.start() - known, match.end() - known))
        return spans
