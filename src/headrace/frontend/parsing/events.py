"""What a model's output turns out to be."""

from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class CallArguments:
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
