"""The one parser, which turns a model's text into events by following the declarations of its formats."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import groupby

from headrace.frontend.parsing.declarations import Call, Layout, NotACall, ReasoningFormat
from headrace.frontend.parsing.events import CallStart, Content, Event, Reasoning
from headrace.frontend.parsing.prompt import Start
from headrace.frontend.parsing.reader import BLANKS, TAG, CutOff, Reader, Reading, Sink, discard
from headrace.frontend.parsing.schema import Tool


class Passage:
    """Reasoning or content, without the whitespace that only sets it apart from markup."""

    def __init__(self, sink: Sink, trim_start: bool, trim_end: bool) -> None:
        self.started = False
        self.trim_start = trim_start
        self._trim_end = trim_end
        self._sink = sink
        self._blanks: list[str] = []

    def write(self, text: str) -> None:
        if self.trim_start and not self.started:
            self._blanks.clear()
            text = text.lstrip()
        body = text.rstrip() if self._trim_end else text
        if body:
            self._sink("".join([*self._blanks, body]))
            self._blanks.clear()
            self.started = True
        self._blanks.append(text[len(body) :])

    def flush(self) -> None:
        if (blanks := "".join(self._blanks)) and (self.started or not self.trim_start):
            self._sink(blanks)
        self._blanks.clear()


class OutputParser:
    """Parses one reply. `ChatFormat.parser` makes these."""

    def __init__(
        self,
        thinking: ReasoningFormat | None,
        start: Start,
        layouts: Sequence[Layout],
        tools: Sequence[Tool],
        special: Collection[str],
        separate_reasoning: bool,
        constrained: bool,
    ) -> None:
        """`special` has the tags that reach the parser only because it has asked to see them."""
        self.reasoning = start in (Start.REASONING, Start.MID_REASONING)
        self.in_call = False
        self._thinking = thinking
        self._layouts = layouts if tools and not constrained else ()
        self._tools = {tool.name: tool for tool in tools}
        self._special = special
        self._separate_reasoning = separate_reasoning
        self._constrained = constrained
        self._triggers = {layout.trigger for layout in self._layouts if not layout.bare}
        self._stray = {*special, *(tag for layout in self._layouts for tag in TAG.findall(layout.markup))}

        self._events: list[Event] = []
        self._reader = Reader()
        self._content = Passage(
            lambda text: self._events.append(Content(text)),
            trim_start=start is Start.ANSWER and not constrained,
            trim_end=bool(self._layouts),
        )
        self._passage: Passage | None = self._content  # the one being read, or None inside markup
        self._reading = self._read_reply(start)

    def push(self, text: str) -> list[Event]:
        self._reader.feed(text)
        next(self._reading, None)
        return self._take_events()

    def finish(self, cut_off: bool = False) -> list[Event]:
        """Half a marker is dropped. A lone `<` is taken for one only if the reply is known to be `cut_off`."""
        self._reader.ended = True
        with suppress(CutOff):
            next(self._reading, None)
        if passage := self._passage:
            rest = self._reader.unread
            if (len(rest) == 1 and not cut_off) or (self._constrained and not self.reasoning):
                passage.write(rest)
            passage.flush()
        self._passage = None
        return self._take_events()

    def _take_events(self) -> list[Event]:
        """With neighbouring texts of one kind joined."""
        events: list[Event] = []
        for kind, run in groupby(self._events, type):
            if kind is CallStart:
                events.extend(run)
            else:
                join: Callable[[str], Event] = kind
                events.append(join("".join(event.text for event in run if not isinstance(event, CallStart))))
        self._events.clear()
        return events

    def _read_reply(self, start: Start) -> Reading[None]:
        marker = None
        if (thinking := self._thinking) and start not in (Start.ANSWER, Start.MID_ANSWER):
            if self.reasoning or (yield from self._read_opening(thinking)):
                marker = yield from self._read_reasoning(thinking, start)
            if self._constrained and thinking.answer:
                yield from self._skip(thinking.answer)
        if self._constrained:
            yield from self._reader.until([], self._content.write)
        yield from self._read_content(marker)

    def _read_opening(self, thinking: ReasoningFormat) -> Reading[bool]:
        blanks = Passage(self._content.write, trim_start=False, trim_end=True)
        try:
            yield from self._reader.stream(BLANKS, blanks.write)
            opened = yield from self._reader.accept(thinking.opening.strip())
        except CutOff:
            blanks.flush()
            if thinking.answer:  # the content has a header too, so this is markup either way
                self._passage = None
            raise
        if not opened or not self._separate_reasoning:
            blanks.flush()
        if opened:
            self._keep_tag(opened)
        return opened is not None

    def _read_reasoning(self, thinking: ReasoningFormat, start: Start) -> Reading[str | None]:
        """Returns the trigger of a call, if that is what ended the reasoning."""
        self.reasoning = True
        passage = self._content
        if self._separate_reasoning:
            fresh = start is not Start.MID_REASONING
            passage = Passage(lambda text: self._events.append(Reasoning(text)), trim_start=fresh, trim_end=True)
            self._content.trim_start = not self._constrained
        self._passage = passage
        endings = {thinking.closing, *(self._triggers if thinking.ended_by_calls else ())}
        # Some models repeat the opening tag that the prompt has written for them.
        markers = [*endings, *self._special, *([thinking.opening.strip()] if self._separate_reasoning else [])]
        while (marker := (yield from self._reader.until(markers, passage.write))) not in endings:
            pass
        self.reasoning = False
        self._passage = self._content
        if marker != thinking.closing:
            return marker
        self._keep_tag(marker)
        if self._constrained and (yield from self._skip(thinking.gap)):
            self._keep_tag(thinking.gap)
        return None

    def _read_content(self, marker: str | None) -> Reading[None]:
        thinking = self._thinking
        markers = [*self._triggers, *self._stray]
        if thinking and thinking.header:
            markers += [thinking.opening, thinking.header[0], *thinking.framing]
        bare = [layout for layout in self._layouts if layout.bare]
        while True:
            if marker in self._triggers:
                yield from self._read_calls([layout for layout in self._layouts if layout.trigger == marker])
            elif thinking and thinking.header and marker == thinking.opening:
                yield from self._read_reasoning(thinking, Start.REASONING)
            elif thinking and thinking.header and marker == thinking.header[0]:
                self._passage = None
                yield from self._reader.until([thinking.header[1]], discard)
                self._passage = self._content
                bare = []  # a bare call would have been in the header
            if bare and not self._content.started:
                while (yield from self._read_calls(bare)) and not self._content.started:
                    pass
            marker = yield from self._reader.until(markers, self._content.write)

    def _read_calls(self, layouts: Sequence[Layout]) -> Reading[bool]:
        """Reads a run of calls in one of the layouts. If there is none after all, what was read is content."""
        reader, bare = self._reader, layouts[0].bare
        if bare:
            yield from reader.stream(BLANKS, self._content.write)
        self._passage, self.in_call = None, not bare
        reader.tape = tape = []
        found = False
        with suppress(NotACall):
            index = yield from reader.choose(
                *(each.trigger + each.opening if bare else each.opening for each in layouts)
            )
            while index is not None:
                layout, self.in_call = layouts[index], not bare
                yield from layout.call.read(reader, Call(self._tools, self._emit_call, known_only=bare and not found))
                found, self.in_call, self._content.trim_start = True, False, True
                if (yield from reader.choose(layout.closing, layout.separator)) != 1:
                    index = None
                reader.tape = tape = []
        reader.tape, self.in_call = None, False
        self._content.write(TAG.sub(lambda tag: "" if tag[0] in self._stray else tag[0], "".join(tape)))
        if found:
            yield from reader.skip_blanks()  # if the reply ends here, the blanks before the calls go too
        self._passage = self._content
        return found

    def _emit_call(self, event: Event) -> None:
        self._reader.tape, self.in_call = None, True
        self._events.append(event)

    def _skip(self, markup: str) -> Reading[str | None]:
        self._passage = None
        found = yield from self._reader.accept(markup)
        self._passage = self._content
        return found

    def _keep_tag(self, markup: str) -> None:
        """Reasoning that stays in the content keeps its tags, unless a detokeniser would have skipped them."""
        if not self._separate_reasoning and not any(tag in markup for tag in self._special):
            self._content.write(markup)
