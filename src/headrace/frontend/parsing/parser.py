"""The one parser, which turns a model's text into events by following the declarations of its formats."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from headrace.frontend.parsing.declarations import Call, Layout, NotACall, ReasoningFormat
from headrace.frontend.parsing.events import Content, Event, Reasoning, merged
from headrace.frontend.parsing.passage import Passage
from headrace.frontend.parsing.prompt import Start
from headrace.frontend.parsing.reader import BLANKS, TAG, Reader, Reading, discard, words
from headrace.frontend.parsing.schema import Tool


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
        self._layouts = layouts if tools else ()
        self._tools = {tool.name: tool for tool in tools}
        self._special = special
        self._separate_reasoning = separate_reasoning
        self._constrained = constrained
        self._bare = [layout for layout in self._layouts if layout.bare]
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
        self._may_be_content = False  # what is being read began like a call, but has not yet proved to be one
        self._reading = self._read_reply(start)

    def push(self, text: str) -> list[Event]:
        self._reader.feed(text)
        next(self._reading, None)
        return self._take_events()

    def finish(self, cut_off: bool = False) -> list[Event]:
        """Half a marker, or a call with no name yet, is dropped if the reply is `cut_off`, and is otherwise text."""
        taken, unread = self._reader.tape, "" if cut_off else self._reader.unread
        if self._may_be_content and not (cut_off or self._constrained):
            self._passage = self._content
        if passage := self._passage:
            passage.write(self._without_markup("".join([*(taken or ()), unread]), passage))
            passage.flush()
        self._passage, self._may_be_content = None, False
        return self._take_events()

    def _take_events(self) -> list[Event]:
        events = merged(self._events)
        self._events.clear()
        return events

    def _read_reply(self, start: Start) -> Reading[None]:
        thinking = self._thinking
        marker = None
        if thinking and thinking.header and start is Start.MID_ANSWER:
            self._content.started = True  # the header, where a bare call would stand, is in the prompt
        if thinking and (self.reasoning or (start is Start.OPEN and (yield from self._read_opening(thinking)))):
            marker = yield from self._read_reasoning(thinking, start)
        if self._constrained:
            header = thinking.answer if thinking and start is not Start.MID_ANSWER else ""
            yield from self._read_constrained(marker, header)
        else:
            yield from self._read_content(marker)

    def _read_opening(self, thinking: ReasoningFormat) -> Reading[bool]:
        if thinking.answer:  # the content has a header too, so this is markup either way
            self._passage = None
        taken = self._reader.tape = []
        yield from self._reader.skip_blanks()
        opened = yield from self._reader.accept(thinking.opening.strip())
        self._reader.tape, self._passage = None, self._content
        if opened:
            self._keep_tag("".join(taken))
        else:
            self._content.write("".join(taken))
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

    def _read_constrained(self, marker: str | None, header: str) -> Reading[None]:
        """A grammar allows either calls or its own content, so after the first few characters nothing is markup."""
        if self._layouts and not marker:
            self._passage = None if header else self._content
            yield from self._reader.stream(BLANKS, self._content.write)
            marker = yield from self._reader.accept(*self._triggers)
        if self._layouts and (yield from self._read_calls(marker)):
            yield from self._read_content(None)
        yield from self._skip(header)
        yield from self._reader.until([], self._content.write)

    def _read_content(self, marker: str | None) -> Reading[None]:
        thinking = self._thinking
        markers = [*self._triggers, *self._stray]
        if thinking and thinking.header:
            markers += [thinking.opening, thinking.header[0], *thinking.framing]
        while True:
            if thinking and thinking.header and marker == thinking.header[0]:
                self._passage = None
                yield from self._reader.until([thinking.header[1]], discard)
                self._passage = self._content
            elif thinking and thinking.header and marker == thinking.opening:
                yield from self._read_reasoning(thinking, Start.REASONING)
            elif marker in self._triggers:
                yield from self._read_calls(marker)
            elif self._bare and (not self._content.started or (thinking and marker in thinking.framing)):
                while (yield from self._read_calls(None)) and not self._content.started:
                    pass
            marker = yield from self._reader.until(markers, self._content.write)

    def _read_calls(self, trigger: str | None) -> Reading[bool]:
        """Reads the calls after a trigger, or bare ones. If there is none after all, what was read is content."""
        reader = self._reader
        if trigger:
            layouts = [layout for layout in self._layouts if layout.trigger == trigger]
            openings = [layout.opening for layout in layouts]
        else:
            layouts, openings = self._bare, [layout.trigger + layout.opening for layout in self._bare]
            yield from reader.stream(BLANKS, self._content.write)
        if trigger or not self._constrained:
            self._passage = None
        self.in_call, found = trigger is not None, False
        taken = reader.tape = [trigger or ""]
        with suppress(NotACall):
            self._may_be_content = True
            yield from reader.skip_blanks()
            # Mistral's tags begin as its array of calls does.
            if (yield from reader.foresee(*self._stray.difference(*map(words, openings)))):
                raise NotACall
            if (index := (yield from reader.choose(*openings))) is None:
                raise NotACall
            layout = layouts[index]
            while True:
                call = Call(layout, self._tools, self._emit, sure=found or bool(layout.trigger))
                yield from layout.call.read(reader, call)
                self.in_call, found = False, True
                taken = []
                if (yield from reader.choose(layout.closing, layout.separator)) != 1:
                    break
                self.in_call, self._may_be_content, reader.tape = not layout.bare, True, taken
        self.in_call, self._may_be_content, reader.tape = False, False, None
        self._content.write(self._without_markup("".join(taken), self._content))
        if found:
            yield from reader.skip_blanks()
        self._passage = self._content
        return found

    def _emit(self, event: Event) -> None:
        """From its first event on, a call can no longer turn out to be content."""
        self.in_call, self._may_be_content, self._reader.tape, self._passage = True, False, None, None
        self._content.interrupt()
        self._events.append(event)

    def _without_markup(self, text: str, passage: Passage) -> str:
        if self._constrained or passage is not self._content:
            return text
        return "".join(part for part in TAG.split(text) if part not in self._stray)

    def _skip(self, markup: str) -> Reading[str | None]:
        self._passage = None
        found = yield from self._reader.accept(markup)
        self._passage = self._content
        return found

    def _keep_tag(self, markup: str) -> None:
        """Reasoning that stays in the content keeps its tags, unless a detokeniser would have skipped them."""
        if not self._separate_reasoning and not any(tag in markup for tag in self._special):
            self._content.write(markup)
