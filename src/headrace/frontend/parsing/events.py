"""What a model's output turns out to be."""

from dataclasses import dataclass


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
