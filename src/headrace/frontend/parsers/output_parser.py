"""The streaming parser of reasoning and tool calls. It is the only one, and follows the declared formats."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from headrace.frontend.parsers.declarations import Call, CallLayout, NotACall, ReasoningFormat
from headrace.frontend.parsers.events import Content, Event, Reasoning, merged
from headrace.frontend.parsers.prompt import Start
from headrace.frontend.parsers.reader import BLANKS, END, TAG, Reader, Reading, discard, words
from headrace.frontend.parsers.tools.json_call import copy_arguments
from headrace.frontend.parsers.tools.schema import Tool
from headrace.frontend.parsers.trimmed_text import TrimmedText

AFTER_CALL = re.compile(r"[\s}]*")  # with as many closing braces as the model writes
RECIPIENT = re.compile(r"\bto=(?:functions?\.)?([\w.-]+)")


class OutputParser:
    """Parses one reply. `ChatFormat.parser` makes these."""

    def __init__(
        self,
        thinking: ReasoningFormat | None,
        start: Start,
        layouts: Sequence[CallLayout],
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
        self._stray = {*special, *(tag for layout in self._layouts for tag in layout.tags)}

        self._events: list[Event] = []
        self._reader = Reader()
        self._content = TrimmedText(
            lambda text: self._events.append(Content(text)),
            trim_start=start is Start.ANSWER and not constrained,
            trim_end=bool(self._layouts),
        )
        self._section: TrimmedText | None = self._content  # the one being read, or None inside markup
        self._reading = self._read_reply(start)

    def push(self, text: str) -> list[Event]:
        self._reader.feed(text)
        next(self._reading, None)
        return self._take_events()

    def finish(self, cut_off: bool = False) -> list[Event]:
        """Half a marker, or a call with no name yet, is dropped if the reply is `cut_off`, and is otherwise text.

        Likewise, an open call stays open if the reply is `cut_off`, and is otherwise completed.
        """
        if not cut_off:
            self._reader.close()
            next(self._reading, None)
        if section := self._section:
            section.write(self._without_markup("".join(self._reader.tape or ())))
            section.flush()
        self._section = None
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
        if marker == END:
            return
        if self._constrained:
            header = thinking.answer if thinking and start is not Start.MID_ANSWER else ""
            yield from self._read_constrained(marker, header)
        else:
            yield from self._read_content(marker)

    def _read_opening(self, thinking: ReasoningFormat) -> Reading[bool]:
        if thinking.answer:  # the content has a header too, so this is markup either way
            self._section = None
        taken = self._reader.tape = []
        yield from self._reader.skip_blanks()
        opened = yield from self._reader.accept(thinking.opening.strip())
        self._reader.tape, self._section = None, self._content
        if opened:
            self._keep_tag("".join(taken))
        else:
            self._content.write("".join(taken))
        return opened is not None

    def _read_reasoning(self, thinking: ReasoningFormat, start: Start) -> Reading[str | None]:
        """Returns the trigger of a call, or `END`, if that is what ended the reasoning."""
        self.reasoning = True
        section = self._content
        if self._separate_reasoning:
            fresh = start is not Start.MID_REASONING
            section = TrimmedText(lambda text: self._events.append(Reasoning(text)), trim_start=fresh, trim_end=True)
            self._content.trim_start = not self._constrained
        self._section = section
        endings = {thinking.closing, END, *(self._triggers if thinking.ended_by_calls else ())}
        # Some models repeat the opening tag that the prompt has written for them.
        repeated = [thinking.opening.strip()] if self._separate_reasoning else []
        markers = [thinking.closing, *self._triggers, *self._special, *repeated]
        while (marker := (yield from self._reader.until(markers, section.write))) not in endings:
            if marker in self._triggers and (yield from self._read_final_calls(marker, thinking, section)):
                self._section = None
                return END
        if marker == END:
            return END
        self.reasoning = False
        self._section = self._content
        if marker != thinking.closing:
            return marker
        self._keep_tag(marker)
        if self._constrained and (yield from self._skip(thinking.gap)):
            self._keep_tag(thinking.gap)
        return None

    def _read_final_calls(self, trigger: str, thinking: ReasoningFormat, section: TrimmedText) -> Reading[bool]:
        """Calls inside reasoning are drafts, unless the reply ends with them: then its closing tag was forgotten."""
        reader = self._reader
        lookahead = OutputParser(None, Start.ANSWER, self._layouts, [*self._tools.values()], (), True, False)
        events = lookahead.push(trigger)
        taken = reader.tape = [trigger]
        while not (events and isinstance(events[-1], Content)) and not (
            yield from reader.peek_option(thinking.closing)
        ):
            if (character := (yield from reader.character())) == END:
                events += lookahead.finish()
                if not events or Content in map(type, events):
                    break
                reader.tape = None
                self._events += events
                return True
            events += lookahead.push(character)
        reader.tape = None
        section.write(self._without_markup("".join(taken)))
        return False

    def _read_constrained(self, marker: str | None, header: str) -> Reading[None]:
        """A grammar allows either calls or its own content, so after the first few characters nothing is markup."""
        if self._layouts and not marker:
            self._section = None if header else self._content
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
            markers += [thinking.header[0], *thinking.framing]
        while marker != END:
            if thinking and thinking.header and marker == thinking.header[0]:
                yield from self._read_header(thinking, *thinking.header)
            elif marker in self._triggers:
                yield from self._read_calls(marker)
            elif self._bare and (not self._content.started or (thinking and marker in thinking.framing)):
                while (yield from self._read_calls(None)) and not self._content.started:
                    pass
            marker = yield from self._reader.until(markers, self._content.write)

    def _read_header(self, thinking: ReasoningFormat, begin: str, end: str) -> Reading[None]:
        """Models put a header's words in any order, and leave some out. Reads on if it is not the content's."""
        self._section = None
        parts = [begin]
        yield from self._reader.until([end], parts.append)
        self._section = self._content
        header = "".join(parts)
        recipient = RECIPIENT.search(header)
        if recipient and recipient[1] in self._tools and self._layouts:
            call = Call(self._reader, self._layouts[0], self._tools, self._emit, sure=True)
            call.start(recipient[1])
            yield from copy_arguments(self._reader, call.write, call)
            self.in_call, self._section = False, self._content
        elif header.startswith(thinking.opening.removesuffix(end)):
            yield from self._read_reasoning(thinking, Start.REASONING)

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
            self._section = None
        self.in_call, found = trigger is not None, False
        taken = reader.tape = [trigger or ""]
        with suppress(NotACall):
            yield from reader.skip_blanks()
            # Mistral's tags begin as its array of calls does.
            if (yield from reader.peek_option(*self._stray.difference(*map(words, openings)))):
                raise NotACall
            if (index := (yield from reader.choose(*openings))) is None:
                raise NotACall
            layout = layouts[index]
            # Where layouts share a trigger, the next call is read afresh, since it may have another one.
            separators = [] if len(layouts) > 1 and layout.trigger in layout.separator else [layout.separator]
            announced = bool(layout.trigger)
            while True:
                call = Call(reader, layout, self._tools, self._emit, sure=announced)
                yield from layout.call.read(reader, call)
                self.in_call, found = False, True
                taken = []
                yield from reader.stream(AFTER_CALL, discard)
                announced = (yield from reader.choose(layout.closing, *separators)) == 1
                if not announced and (yield from reader.skip_blanks()) != "{":
                    break
                self.in_call, reader.tape = announced and not layout.bare, taken
        self.in_call, reader.tape = False, None
        self._content.write(self._without_markup("".join(taken)))
        if found:
            yield from reader.skip_blanks()
        self._section = self._content
        return found

    def _emit(self, event: Event) -> None:
        """From its first event on, a call can no longer turn out to be content."""
        self.in_call, self._reader.tape, self._section = True, None, None
        self._content.interrupt()
        self._events.append(event)

    def _without_markup(self, text: str) -> str:
        if self._constrained and not self.reasoning:
            return text
        markup = self._special if self.reasoning else self._stray
        return "".join(part for part in TAG.split(text) if part not in markup)

    def _skip(self, markup: str) -> Reading[str | None]:
        self._section = None
        found = yield from self._reader.accept(markup)
        self._section = self._content
        return found

    def _keep_tag(self, markup: str) -> None:
        """Reasoning that stays in the content keeps its tags, unless a detokeniser would have skipped them."""
        if not self._separate_reasoning and not any(tag in markup for tag in self._special):
            self._content.write(markup)
