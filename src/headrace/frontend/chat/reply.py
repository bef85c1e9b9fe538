"""Parses chat output into events. Stop strings apply to the answer, not to reasoning, tool calls or their markup."""

from headrace.frontend.parsers import CallStart, Content, Event, OutputParser
from headrace.frontend.parsers.events import merged
from headrace.frontend.stops import StopScanner


class ChatReply:
    def __init__(self, parser: OutputParser, stops: StopScanner, keeps_answer: bool) -> None:
        self._parser = parser
        self._stops = stops
        self._keeps_answer = keeps_answer
        self._finds_answer = keeps_answer or stops.has_stops
        self._events: list[Event] = []
        self._answer: list[str] = []
        self._unscanned = ""  # of the answer; a pattern is tried once for each token
        self._after_reasoning = False  # and before the answer's first word
        self._has_calls = False

    @property
    def answer(self) -> str:
        """Empty, unless it `keeps_answer`."""
        return "".join(self._answer)

    @property
    def in_answer(self) -> bool:
        return not (self._parser.reasoning or self._parser.in_call)

    @property
    def has_whole_calls(self) -> bool:
        """A stop stands in the answer, so the calls before it are whole, whatever the parser has read since."""
        return self._has_calls and (self._stops.matched is not None or not self._parser.in_call)

    def push(self, text: str) -> bool:
        """Takes one token's text. Returns whether that had a part in reasoning."""
        reasoned = False
        # Reasoning that is not to be separated is content too, so only the parser's state tells it from the answer.
        for piece in text if text and self._finds_answer else [text]:
            was_reasoning = self._parser.reasoning
            events = self._parser.push(piece)
            is_reasoning = was_reasoning or self._parser.reasoning
            self._note(events, is_reasoning)
            reasoned |= is_reasoning
        self._scan()
        return reasoned

    def finish(self, rest: str, cut_off: bool) -> None:
        self.push(rest)
        is_reasoning = self._parser.reasoning
        self._note(self._parser.finish(cut_off), is_reasoning)
        self._end_run()

    def take(self) -> list[Event]:
        events, self._events = merged(self._events), []
        return events

    def _note(self, events: list[Event], is_reasoning: bool) -> None:
        self._after_reasoning |= is_reasoning
        for event in events:
            if self._finds_answer and isinstance(event, Content) and not is_reasoning:
                self._after_reasoning &= event.text.isspace()
                if not self._after_reasoning:
                    self._unscanned += event.text
                    continue
            self._end_run()
            if self._stops.matched is None:
                self._events.append(event)
                self._has_calls |= isinstance(event, CallStart)

    def _scan(self) -> None:
        text, self._unscanned = self._unscanned, ""
        if text and self._stops.matched is None:
            self._write(self._stops.push(text))

    def _end_run(self) -> None:
        """No stop reaches across reasoning or a call, so what was held back for one comes before those."""
        if self._finds_answer:
            self._scan()
            self._write(self._stops.flush())

    def _write(self, text: str) -> None:
        if text:
            self._events.append(Content(text))
            if self._keeps_answer:
                self._answer.append(text)
