"""Cross-attention metadata: the multimodal items outside the sequence, and which tokens attend to them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Projection = Callable[[Tensor], Tensor]
"""Computes a layer's keys and values from an item's [n, hidden size] embeddings."""


class CrossKVSource(NamedTuple):
    project: Callable[[Projection], Tensor]  # applies a projection to the item's embeddings, or reuses the result
    visible: int  # how many leading embeddings are attended to


class CrossKV(NamedTuple):
    """Consecutive tokens of one row that attend to the same sources."""

    tokens: int
    sources: Sequence[CrossKVSource]


class CrossAttnMetadata(NamedTuple):
    """The tokens whose prompts have such items. Its host-side part changes from step to step too."""

    tokens: Tensor  # [n], concatenated in the order of `views`
    following: Tensor  # [n, 1] bool: the token is at or after its prompt's first item
    views: Sequence[CrossKV]
