"""The types that declare a reasoning or tool-call format. The parser and the grammars work from these alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from headrace.frontend.parsers.events import CallArguments, CallStart, Event
from headrace.frontend.parsers.lark import Lark
from headrace.frontend.parsers.reader import TAG, Reader, Reading
from headrace.frontend.parsers.tools.schema import Tool


class NotACall(Exception):
    """What began like a call is ordinary text. It is raised only before the call has started."""


class Call:
    """Where a syntax reports the call that it is reading."""

    def __init__(
        self, reader: Reader, layout: "CallLayout", tools: Mapping[str, Tool], emit: Callable[[Event], None], sure: bool
    ) -> None:
        """Unless the parser is `sure` that this is a call, only a known tool's name makes it one."""
        self.name = ""
        self.layout = layout
        self.tools = tools
        self._reader = reader
        self._emit = emit
        self._sure = sure
        self._keys = 0

    @property
    def declared(self) -> list[str]:
        """The names of the tool's arguments."""
        tool = self.tools.get(self.name)
        return tool.argument_names if tool else []

    def start(self, name: str) -> None:
        if name not in self.tools and name.removeprefix("functions.") in self.tools:
            name = name.removeprefix("functions.")
        sure = self._sure and not self._reader.closed  # the end of the reply may have cut the name short
        if not name or not (sure or name in self.tools):
            raise NotACall
        self.name = name
        self._emit(CallStart(name))

    def write(self, json_text: str) -> None:
        if json_text:
            self._emit(CallArguments(json_text))

    def write_key(self, json_key: str) -> None:
        self.write(f"{', ' if self._keys else '{'}{json_key}: ")
        self._keys += 1

    def close_keys(self) -> None:
        self.write("}" if self._keys else "{}")

    def types(self, key: str) -> set[str]:
        tool = self.tools.get(self.name)
        return tool.argument_types(key) if tool else set()


class Syntax(Protocol):
    """How one call writes its name and arguments."""

    @property
    def markup(self) -> str:
        """Text that holds every tag of the syntax."""

    def read(self, reader: Reader, call: Call) -> Reading[None]: ...

    def rule(self, lark: Lark, tool: Tool) -> str: ...


@dataclass(frozen=True)
class CallLayout:
    """Calls are written as `trigger opening call (separator call)* closing`.

    The grammar asks for exactly this. The parser needs the trigger, and ignores whitespace in the rest.
    """

    trigger: str
    opening: str
    call: Syntax
    separator: str
    closing: str
    bare: str = ""  # how the text begins, if no marker announces it. Then it counts only before any content.
    is_slip: bool = False  # models fall into it by mistake, so the parser takes it and no grammar offers it

    @property
    def markup(self) -> str:
        return " ".join([self.trigger, self.opening, self.call.markup, self.separator, self.closing])

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys(TAG.findall(self.markup)))

    @property
    def endings(self) -> list[str]:
        """The tags that can only stand after a call."""
        head = self.call.markup if TAG.fullmatch(self.trigger) else self.trigger + self.call.markup
        return [tag for tag in TAG.findall(self.separator + self.closing) if tag not in head]


@dataclass(frozen=True)
class ToolFormat:
    names: tuple[str, ...]
    template_markers: tuple[str, ...]  # texts that are all in a chat template of this format
    layouts: tuple[CallLayout, ...]


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply is written as `(opening reasoning closing gap)? answer content`."""

    names: tuple[str, ...]
    template_markers: tuple[str, ...]
    opening: str = "<think>"
    closing: str = "</think>"
    gap: str = ""
    answer: str = ""
    ended_by_calls: bool = False  # the model may go from reasoning straight to a call
    # Where a reply is a series of messages: the tags around a header, and the markup between two messages.
    header: tuple[str, str] | None = None
    framing: tuple[str, ...] = ()

    @property
    def markup(self) -> str:
        return " ".join([self.opening, self.closing, self.gap, self.answer, *self.framing])
