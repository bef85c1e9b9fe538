"""Tokens to text, one token at a time, so that the result cannot depend on how tokens were grouped into steps."""

import codecs
from collections.abc import Sequence

from headrace.frontend.tokenizer import Tokenizer


class Detokenizer:
    """Holds back only the bytes of an unfinished character, which are three at most."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        return "" if token_id in self._skipped else self._utf8.decode(self._tokenizer.token_bytes(token_id))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopScanner:
    """Passes text on up to the first stop string, holding back whatever could be the start of one."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._keep_stop = keep_stop
        self._held = ""

    def would_match(self, text: str) -> bool:
        return any(stop in self._held + text for stop in self._stops)

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if found := [(start, len(stop), stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, length, self.matched = min(found)
            self._held = ""
            return text[: start + length if self._keep_stop else start]
        safe = min(start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial_match(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` begins, or `len(text)`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
