"""The events that the output parser emits: content, reasoning and tool calls."""

from itertools import groupby

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    text: str


class Content(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    name: str


class CallArguments(Struct, frozen=True):
    """A fragment of the latest call's arguments. Those of a complete call join to a JSON object."""

    text: str


Event = Reasoning | Content | CallStart | CallArguments


def merged(events: list[Event]) -> list[Event]:
    """A copy, with neighbouring texts of one kind joined."""
    if len(events) < 2:
        return events.copy()
    joined: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is CallStart:
            joined.extend(run)
        else:
            joined.append(kind("".join(event.text for event in run if not isinstance(event, CallStart))))
    return joined
