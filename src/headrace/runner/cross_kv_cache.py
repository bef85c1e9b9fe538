"""Keeps on the device, within a budget, what layers make of the media that they attend to."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.contract.multimodal import MultiModalItem
from headrace.contract.step import Step
from headrace.ops import Ops
from headrace.ops.cross_kv import CrossAttnMetadata, CrossKV, CrossKVSource, Projection
from headrace.ops.transfer import upload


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

    def source(self, mm_item: MultiModalItem, padded: bool) -> CrossKVSource:
        assert mm_item.features is not None
        count = len(mm_item.features.attended) // (self._hidden_size * self._ops.activation_dtype.itemsize)
        return CrossKVSource(partial(self._get, mm_item), count if padded else count - mm_item.features.padding)

    def _get(self, mm_item: MultiModalItem, projection: Projection | None) -> Tensor:
        if (tensor := self._kept.get(mm_item.key, {}).get(projection)) is None:
            tensor = projection(self._get(mm_item, None)) if projection else self._upload(mm_item)
            while self._room < tensor.nbytes and self._kept and next(iter(self._kept)) not in self._needed:
                self._room += sum(each.nbytes for each in self._kept.popitem(last=False)[1].values())
            if self._room >= tensor.nbytes:
                self._room -= tensor.nbytes
                self._kept.setdefault(mm_item.key, {})[projection] = tensor
        return tensor

    def _upload(self, mm_item: MultiModalItem) -> Tensor:
        assert mm_item.features is not None
        raw = upload(np.frombuffer(mm_item.features.attended, np.uint8).copy(), np.uint8, self._ops.device)
        return raw.view(self._ops.activation_dtype).view(-1, self._hidden_size)


class Stretch(NamedTuple):
    """Of a row, with no medium's token after its first."""

    tokens: range  # in the step
    media: Sequence[MultiModalItem]  # that it sees
    following: bool


def stretches(media: Sequence[MultiModalItem], positions: range, first: int) -> Iterator[Stretch]:
    """Cuts up a row that has those positions, and begins with the step's token `first`.

    A token sees the last medium up to itself, and those directly before that one. Before the first medium it sees
    them all, padding included: the models were trained with a mask that is lifted where it would hide everything.
    """
    places = [mm_item.span.start for mm_item in media]
    cuts = [positions.start, *(place for place in places if place in positions[1:]), positions.stop]
    for start, stop in pairwise(cuts):
        last = sum(place <= start for place in places)
        earliest = max((index for index in range(1, last) if places[index] > media[index - 1].span.stop), default=0)
        tokens = range(first + start - positions.start, first + stop - positions.start)
        yield Stretch(tokens, media[earliest:last] or media, following=last > 0)


class CrossKVCache:
    def __init__(self, ops: Ops, hidden_size: int, budget: int) -> None:
        self._device = ops.device
        self._store = Store(ops, hidden_size, budget)
        self._media: dict[int, Sequence[MultiModalItem]] = {}  # by slot

    def of(self, step: Step) -> CrossAttnMetadata | None:
        for slot in step.finished_slots:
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
        self._store.begin_step({mm_item.key for each in found for mm_item in each.media})
        marks = [(token, each.following) for each in found for token in each.tokens]
        tokens, following = upload(marks, np.int64, self._device).unbind(1)
        views = [
            CrossKV(
                len(each.tokens), [self._store.source(mm_item, padded=not each.following) for mm_item in each.media]
            )
            for each in found
        ]
        return CrossAttnMetadata(tokens, following[:, None].to(torch.bool), views)
