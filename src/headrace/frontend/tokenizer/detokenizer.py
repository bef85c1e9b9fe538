"""The incremental detokenizer. It takes one token at a time, so the text cannot depend on how steps grouped them."""

import codecs

from headrace.frontend.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Holds back only the bytes of an unfinished character, which are three at most."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, markers: frozenset[int] = frozenset()) -> None:
        """`markers` are special tokens that a parser must see, and so are never skipped."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids - markers if skip_special_tokens else frozenset()
        self._buffer = b""

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._buffer + self._tokenizer.token_bytes(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._buffer = data[used:]
        return text

    def flush(self) -> str:
        held, self._buffer = self._buffer, b""
        return held.decode(errors="replace")


def start_of_partial_match(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` begins, or `len(text)`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
