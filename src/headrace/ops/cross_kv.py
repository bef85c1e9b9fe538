"""Media that stay outside the sequence, and which of a step's tokens attend to them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Projection = Callable[[Tensor], Tensor]
"""A layer's keys and values, from a medium's [n, hidden size] features."""


class CrossKVSource(NamedTuple):
    project: Callable[[Projection], Tensor]  # applies one to the medium's features, or remembers the result
    visible: int  # leading features


class CrossKV(NamedTuple):
    """Consecutive tokens of one row that see the same."""

    tokens: int
    sources: Sequence[CrossKVSource]


class CrossAttnMetadata(NamedTuple):
    """The tokens whose prompts have such media. This differs from step to step in the host's memory too."""

    tokens: Tensor  # [n], a view's after the other's
    following: Tensor  # [n, 1] bool: it is not before its prompt's first medium
    views: Sequence[CrossKV]
