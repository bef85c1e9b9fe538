"""Reasoning or content, without the whitespace that only sets it apart from markup."""

from headrace.frontend.parsers.reader import Sink


class TrimmedText:
    """With `trim_end`, whitespace is held until more text follows, or until `flush` says that no markup did."""

    def __init__(self, sink: Sink, trim_start: bool, trim_end: bool) -> None:
        self.started = False
        self.trim_start = trim_start
        self._trim_end = trim_end
        self._sink = sink
        self._blanks: list[str] = []
        self._ends_in_markup = False

    def write(self, text: str) -> None:
        if self.trim_start and not self.started:
            self._blanks.clear()
            text = text.lstrip()
        body = text.rstrip() if self._trim_end else text
        if body:
            self._sink("".join([*self._blanks, body]))
            self._blanks.clear()
            self.started, self._ends_in_markup = True, False
        self._blanks.append(text[len(body) :])

    def interrupt(self) -> None:
        """Markup stands here, so the blanks around it count only if there is text on both sides."""
        self.trim_start = self._ends_in_markup = True

    def flush(self) -> None:
        if (blanks := "".join(self._blanks)) and not self._ends_in_markup:
            self._sink(blanks)
        self._blanks.clear()
