"""Content blocks, as the Responses and Messages APIs have them. A stream opens, grows and closes one at a time."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from headrace.contract.sampling import Logprob
from headrace.frontend.output_processor import RequestState
from headrace.frontend.parsers import CallArguments, CallStart, Content, Event, Reasoning

Kind = Literal["reasoning", "text", "call"]
Json = dict[str, Any]


@dataclass
class ContentBlock:
    index: int
    kind: Kind
    name: str  # of the tool, in a call
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # what its ids are made from
    fragments: list[str] = field(default_factory=list)  # of the text, or of a call's JSON arguments
    state: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class BlockResponseBuilder(ABC):
    """Follows one completion. A subclass formats the events."""

    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []
        self.scores: list[Logprob] = []
        self._begun = False

    @abstractmethod
    def reply(self, completion: RequestState) -> Json:
        """For a completion that has finished."""

    @abstractmethod
    def begun(self, completion: RequestState) -> Iterable[Json]: ...

    @abstractmethod
    def opened(self, block: ContentBlock) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: ContentBlock, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: ContentBlock) -> Iterable[Json]: ...

    @abstractmethod
    def ended(self, completion: RequestState) -> Iterable[Json]: ...

    @abstractmethod
    def failed(self, error: Exception) -> Iterable[Json]:
        """For a failure after the stream has begun."""

    def whole(self, completions: list[RequestState]) -> Json:
        [completion] = completions
        for _ in self.events(completion):  # the blocks are built by streaming, so the two cannot disagree
            pass
        return self.reply(completion)

    def events(self, completion: RequestState) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self.begun(completion)
        delta = completion.take()
        self.scores += delta.logprobs
        for event in delta.events:
            yield from self._follow(event)
        if completion.finish and self.blocks:
            natural = completion.called_tools if self.blocks[-1].kind == "call" else completion.finish.reason == "stop"
            yield from self._close(natural)

    def last_events(self, completions: list[RequestState]) -> Iterable[Json]:
        return self.ended(completions[0])

    def _follow(self, event: Event) -> Iterator[Json]:
        match event:
            case Reasoning(text):
                yield from self._grow("reasoning", text)
            case Content(text):
                yield from self._grow("text", text)
            case CallStart(name):
                yield from self._open("call", name)
            case CallArguments(text):
                yield from self._grow("call", text)

    def _open(self, kind: Kind, name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self._close(complete=True)
        self.blocks.append(ContentBlock(len(self.blocks), kind, name))
        yield from self.opened(self.blocks[-1])

    def _grow(self, kind: Kind, text: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        self.blocks[-1].fragments.append(text)
        yield from self.grown(self.blocks[-1], text)

    def _close(self, complete: bool) -> Iterable[Json]:
        self.blocks[-1].state = "completed" if complete else "incomplete"
        return self.closed(self.blocks[-1])


def arguments_of(call: ContentBlock) -> Json:
    """As much as was written, read the way that clients read a call that is still streaming."""
    try:
        arguments = from_json(call.text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
