"""Finds stop strings and `stop_regex` matches in streamed text."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import regex
from regex import Match, Pattern

from headrace.errors import RequestError
from headrace.frontend.stop_regex import with_probes
from headrace.frontend.tokenizer.detokenizer import start_of_partial_match

MAX_REPEATS = 10_000  # counted repeats are unrolled when a pattern is compiled
MAX_PROBE_CHARACTERS = 6000  # characters that probes may add to a pattern, which is enough for about 200 anchors
# Patterns run on the event loop. Each request starts with a budget of CPU time, and earns more with each token.
FIRST_SECONDS = 0.1
SECONDS_PER_TOKEN = 0.001


class StopPattern(NamedTuple):
    whole: Pattern[str]
    partial: Pattern[str]  # the same, but a partial match wherever an assertion reads to the end of the text


def compile_stop_regex(source: str) -> StopPattern:
    repeats = regex.findall(r"(\)?)\{([0-9]{1,9})", source)  # only those of a group can hold others
    of_groups = math.prod(max(1, int(count)) for group, count in repeats if group)
    if of_groups * max([1, *(int(count) for group, count in repeats if not group)]) > MAX_REPEATS:
        raise RequestError(f"stop_regex: the counts of its repeats multiply to more than {MAX_REPEATS}.")
    try:
        whole = regex.compile(source, cache_pattern=False)
        refused = whole.flags & (regex.REVERSE | regex.VERBOSE) or whole.search("", timeout=FIRST_SECONDS)
        probing = source if refused else with_probes(source)
        if of_groups * (len(probing) - len(source)) > MAX_PROBE_CHARACTERS:
            raise ValueError("it has too many anchors or look-arounds")
        partial = whole if probing == source else regex.compile(probing, cache_pattern=False)
    except Exception as error:  # besides its own error, the parser lets ValueError, RecursionError and others out
        raise RequestError(f"stop_regex is not valid: {error}") from None
    if refused:
        raise RequestError("stop_regex must not match empty text, nor be reversed or verbose.")
    return StopPattern(whole, partial)


class StopScanner:
    """Passes text on up to the first stop, holding back whatever could be the start of one."""

    def __init__(self, stops: Sequence[str], patterns: Sequence[StopPattern], keep_stop: bool) -> None:
        self.matched: str | None = None  # the string or the pattern
        self._stops = [stop for stop in stops if stop]
        self._patterns = patterns
        self._keep_stop = keep_stop
        self._passed = ""  # only patterns look back at it
        self._buffer = ""
        self._seconds = FIRST_SECONDS

    @property
    def has_stops(self) -> bool:
        return bool(self._stops or self._patterns)

    def would_match(self, text: str) -> bool:
        return bool(self._matches(self._buffer + text))

    def push(self, text: str) -> str:
        if not self.has_stops:
            return text
        self._seconds = min(FIRST_SECONDS, self._seconds + SECONDS_PER_TOKEN)
        self._buffer = text = self._buffer + text
        if matches := self._matches(text):
            start, end, self.matched = min(matches)
            self._buffer = ""
            return text[: end if self._keep_stop else start]
        starts = [start_of_partial_match(text, stop) for stop in self._stops]
        for pattern in self._patterns:
            if match := self._search(pattern.partial, text, partial=True):
                starts.append(match.start() - len(self._passed))
        return self._release(min(starts, default=len(text)))

    def flush(self) -> str:
        return self._release(len(self._buffer))

    def _release(self, length: int) -> str:
        released, self._buffer = self._buffer[:length], self._buffer[length:]
        if self._patterns:
            self._passed += released
        return released

    def _matches(self, text: str) -> list[tuple[int, int, str]]:
        """Of the strings, only the first to be complete: where one lies in another, tokens must not decide."""
        found = [(start, start + len(stop), stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        matches = sorted(found, key=lambda match: (match[1], match[0]))[:1]
        known = len(self._passed)
        for pattern in self._patterns:
            if match := self._search(pattern.whole, text, partial=False):
                matches.append((match.start() - known, match.end() - known, pattern.whole.pattern))
        return matches

    def _search(self, pattern: Pattern[str], text: str, partial: bool) -> Match[str] | None:
        started = time.thread_time()
        try:
            match = pattern.search(self._passed + text, len(self._passed), partial=partial, timeout=FIRST_SECONDS)
        except TimeoutError:
            match, self._seconds = None, 0.0
        self._seconds -= time.thread_time() - started
        if self._seconds <= 0:
            raise RequestError("stop_regex takes too long to match. Try one that backtracks less.")
        return match
