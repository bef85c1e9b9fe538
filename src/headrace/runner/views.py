"""Keeps on the device, within a budget, what layers make of the media that they attend to."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.contract.media import Medium
from headrace.contract.step import Step
from headrace.ops import Ops
from headrace.ops.transfer import upload
from headrace.ops.views import Projection, Source, View, Viewers


class Store:
    """The host keeps the features for as long as a request runs, so whatever is not here can be made again."""

    def __init__(self, ops: Ops, hidden_size: int, budget: int) -> None:
        self._ops = ops
        self._hidden_size = hidden_size
        self._room = budget
        # By a medium's key, least recently used first. Its features themselves are under None.
        self._kept: OrderedDict[bytes, dict[Projection | None, Tensor]] = OrderedDict()
        self._needed: set[bytes] = set()

    def begin_step(self, keys: set[bytes]) -> None:
        """Those media never evict each other. Steps use them in one order, so with too many none would be found."""
        self._needed = keys
        for key in keys & self._kept.keys():
            self._kept.move_to_end(key)

    def source(self, medium: Medium, padded: bool) -> Source:
        assert medium.features is not None
        count = len(medium.features.attended) // (self._hidden_size * self._ops.activation_dtype.itemsize)
        return Source(partial(self._get, medium), count if padded else count - medium.features.padding)

    def _get(self, medium: Medium, projection: Projection | None) -> Tensor:
        if (tensor := self._kept.get(medium.key, {}).get(projection)) is None:
            tensor = projection(self._get(medium, None)) if projection else self._upload(medium)
            while self._room < tensor.nbytes and self._kept and next(iter(self._kept)) not in self._needed:
                self._room += sum(each.nbytes for each in self._kept.popitem(last=False)[1].values())
            if self._room >= tensor.nbytes:
                self._room -= tensor.nbytes
                self._kept.setdefault(medium.key, {})[projection] = tensor
        return tensor

    def _upload(self, medium: Medium) -> Tensor:
        assert medium.features is not None
        raw = upload(np.frombuffer(medium.features.attended, np.uint8).copy(), np.uint8, self._ops.device)
        return raw.view(self._ops.activation_dtype).view(-1, self._hidden_size)


class Stretch(NamedTuple):
    """Of a row, with no medium's token after its first."""

    tokens: range  # in the step
    media: Sequence[Medium]  # that it sees
    following: bool


def stretches(media: Sequence[Medium], positions: range, first: int) -> Iterator[Stretch]:
    """Cuts up a row that has those positions, and begins with the step's token `first`.

    A token sees the last medium up to itself, and those directly before that one. Before the first medium it sees
    them all, padding included: the models were trained with a mask that is lifted where it would hide everything.
    """
    places = [medium.span.start for medium in media]
    cuts = [positions.start, *(place for place in places if place in positions[1:]), positions.stop]
    for start, stop in pairwise(cuts):
        last = sum(place <= start for place in places)
        earliest = max((index for index in range(1, last) if places[index] > media[index - 1].span.stop), default=0)
        tokens = range(first + start - positions.start, first + stop - positions.start)
        yield Stretch(tokens, media[earliest:last] or media, following=last > 0)


class Views:
    def __init__(self, ops: Ops, hidden_size: int, budget: int) -> None:
        self._device = ops.device
        self._store = Store(ops, hidden_size, budget)
        self._media: dict[int, Sequence[Medium]] = {}  # by slot

    def of(self, step: Step) -> Viewers | None:
        for slot in step.vacated:
            del self._media[slot]
        self._media.update((join.slot, join.media) for join in step.joins if join.media)
        found: list[Stretch] = []
        first = 0
        for slot, count, end in zip(step.slots, step.counts, step.ends, strict=True):
            if media := self._media.get(slot):  # once drafts make `end` inexact, the row is past its media anyway
                found += stretches(media, range(end - count, end), first)
            first += count
        if not found:
            return None
        self._store.begin_step({medium.key for each in found for medium in each.media})
        marks = [(token, each.following) for each in found for token in each.tokens]
        tokens, following = upload(marks, np.int64, self._device).unbind(1)
        views = [
            View(len(each.tokens), [self._store.source(medium, padded=not each.following) for medium in each.media])
            for each in found
        ]
        return Viewers(tokens, following[:, None].to(torch.bool), views)
