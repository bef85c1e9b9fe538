"""Finds out from the end of a rendered prompt where in its reply the model starts."""

import re
from collections.abc import Collection, Iterable
from enum import Enum, auto

from headrace.frontend.parsers.declarations import ReasoningFormat
from headrace.frontend.parsers.reader import TAG

ROLE_TAG = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class Start(Enum):
    OPEN = auto()  # the model may reason or not
    REASONING = auto()  # just after the opening tag
    MID_REASONING = auto()
    ANSWER = auto()  # just after the closing tag
    MID_ANSWER = auto()  # whitespace here belongs to the content


def turn_tags(template_source: str, special: Collection[str], reasoning: ReasoningFormat | None) -> frozenset[str]:
    """The tags with which a template divides messages. A think tag before the last of these is someone else's."""
    own = TAG.findall(reasoning.opening + reasoning.closing) if reasoning else []
    return frozenset(tag for tag in TAG.findall(template_source) if tag in special or ROLE_TAG.match(tag)) - set(own)


def find_start(prompt: str, tags: Iterable[str], reasoning: ReasoningFormat | None) -> Start:
    if reasoning is None:
        return Start.MID_ANSWER
    begin = max((prompt.rfind(tag) for tag in tags), default=-1)
    turn = prompt[begin if begin >= 0 else prompt.rstrip().rfind("\n") + 1 :]
    if reasoning.answer and reasoning.answer in turn:
        return Start.MID_ANSWER
    if reasoning.closing in turn:
        return Start.ANSWER if turn.endswith(reasoning.closing) else Start.MID_ANSWER
    _, opened, thought = turn.partition(reasoning.opening.strip())
    if opened:
        return Start.MID_REASONING if thought.strip() else Start.REASONING
    return Start.OPEN
