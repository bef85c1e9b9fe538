"""An incremental reader of streamed text, on which the parsers are built.

Each read is a generator that yields until the text so far decides its result. Code that is written with
`yield from` therefore reads like a parser of the whole text, and cannot tell where that was cut. A text that is
cut off is simply not read further. One that ends by itself is closed, and from then on every read finds `END`.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from headrace.frontend.tokenizer.detokenizer import start_of_partial_match

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # whatever a tokenizer may hold as one added token
BLANKS = re.compile(r"\s*")
END = "\udfff"  # a lone surrogate, which no decoded text holds


def discard(text: str) -> None:
    """The sink for markup."""


def words(markup: str) -> list[str]:
    """Markup without its whitespace, on which models do not agree with their templates."""
    return TAG.sub(r" \1 ", markup).split()


class Reader:
    """Keeps no more unread text than the longest marker, so that time is linear."""

    def __init__(self) -> None:
        self.tape: list[str] | None = None  # while this is a list, it gets a copy of all that is read
        self.closed = False
        self._text = ""
        self._at = 0

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def feed(self, text: str) -> None:
        self._text, self._at = self.unread + text, 0

    def close(self) -> None:
        self.closed = True

    def look_ahead(self, reading: Reading[Result]) -> Reading[Result]:
        """The result of a reading, whose text is then unread again."""
        outer = self.tape
        taken = self.tape = []
        result = yield from reading
        self._text, self._at, self.tape = "".join(taken) + self.unread, 0, outer
        return result

    def peek(self) -> Reading[str]:
        while self._at == len(self._text):
            if self.closed:
                return END
            yield
        return self._text[self._at]

    def character(self) -> Reading[str]:
        if (yield from self.peek()) == END:
            return END
        return self._take(self._at + 1)

    def stream(self, run: re.Pattern[str], sink: Sink) -> Reading[str]:
        """Reads a `run` of the form `[...]*`, and returns the character after it, which stays unread."""
        while True:
            if (yield from self.peek()) == END:
                return END
            if (match := run.match(self._text, self._at)) and match.end() > self._at:
                sink(self._take(match.end()))
            if self._at < len(self._text):
                return self._text[self._at]

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.stream(run, parts.append)
        return "".join(parts)

    def skip_blanks(self) -> Reading[str]:
        return self.stream(BLANKS, discard)

    def peek_option(self, *options: str) -> Reading[str | None]:
        """The longest of the options that comes next, if one does. It stays unread."""
        while True:
            ahead = self._text[self._at : self._at + max(map(len, options), default=0)]
            found = max((option for option in options if ahead.startswith(option)), key=len, default=None)
            undecided = any(option != ahead and option.startswith(ahead) for option in options)
            if self.closed or not undecided:
                return found
            yield

    def accept(self, *options: str) -> Reading[str | None]:
        """Like `peek_option`, but reads it too."""
        found = yield from self.peek_option(*options)
        return None if found is None else self._take(self._at + len(found))

    def choose(self, *options: str) -> Reading[int | None]:
        """Follows the options word by word while any fits. Returns the index of the first that was read whole."""
        left = {index: words(option) for index, option in enumerate(options)}
        while expected := [rest[0] for rest in left.values() if rest]:
            yield from self.skip_blanks()
            if (word := (yield from self.accept(*expected))) is None:
                break
            left = {index: rest[1:] for index, rest in left.items() if rest[:1] == [word]}
        return next((index for index, rest in left.items() if not rest), None)

    def find(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Passes text on up to the first marker. Returns the longest that starts there, which stays unread."""
        pattern = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        longest = max(map(len, markers), default=0)
        initials = {marker[0] for marker in markers}
        while True:
            while not self.closed and initials.isdisjoint(self.unread):  # as for most tokens
                if text := self._take(len(self._text)):
                    sink(text)
                yield
            offset = max(self._at, len(self._text) - longest)
            tail = self._text[offset:]
            safe = offset + min((start_of_partial_match(tail, marker) for marker in markers), default=len(tail))
            if self.closed:
                safe = len(self._text)
            match = pattern.search(self._text, self._at)
            if match and match.start() >= safe:
                match = None  # an earlier or a longer marker may yet be completed
            if text := self._take(match.start() if match else safe):
                sink(text)
            if match:
                return match[0]
            if self.closed:
                return END
            yield

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Like `find`, but reads the marker too."""
        marker = yield from self.find(markers, sink)
        return END if marker == END else self._take(self._at + len(marker))

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.tape is not None:
            self.tape.append(text)
        return text
