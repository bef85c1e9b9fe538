"""The cross-attention KV cache: keeps the keys and values of multimodal items on the device, within a budget."""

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
    """An LRU cache. The host keeps the encoder outputs while a request runs, so evicted entries can be recomputed."""

    def __init__(self, ops: Ops, hidden_size: int, budget: int) -> None:
        self._ops = ops
        self._hidden_size = hidden_size
        self._free_bytes = budget
        # By item key, least recently used first. The encoder output itself is under None.
        self._kept: OrderedDict[bytes, dict[Projection | None, Tensor]] = OrderedDict()
        self._needed: set[bytes] = set()

    def begin_step(self, keys: set[bytes]) -> None:
        """A step's items never evict each other: they are read in a fixed order, so LRU would miss on all of them."""
        self._needed = keys
        for key in keys & self._kept.keys():
            self._kept.move_to_end(key)

    def source(self, item: MultiModalItem, padded: bool) -> CrossKVSource:
        assert item.features is not None
        count = len(item.features.attended) // (self._hidden_size * self._ops.activation_dtype.itemsize)
        return CrossKVSource(partial(self._get, item), count if padded else count - item.features.padding)

    def _get(self, item: MultiModalItem, projection: Projection | None) -> Tensor:
        if (tensor := self._kept.get(item.key, {}).get(projection)) is None:
            tensor = projection(self._get(item, None)) if projection else self._upload(item)
            while self._free_bytes < tensor.nbytes and self._kept and next(iter(self._kept)) not in self._needed:
                self._free_bytes += sum(each.nbytes for each in self._kept.popitem(last=False)[1].values())
            if self._free_bytes >= tensor.nbytes:
                self._free_bytes -= tensor.nbytes
                self._kept.setdefault(item.key, {})[projection] = tensor
        return tensor

    def _upload(self, item: MultiModalItem) -> Tensor:
        assert item.features is not None
        raw = upload(np.frombuffer(item.features.attended, np.uint8).copy(), np.uint8, self._ops.device)
        return raw.view(self._ops.activation_dtype).view(-1, self._hidden_size)


class Segment(NamedTuple):
    """A part of a row in which only the first token can be a multimodal item's."""

    tokens: range  # in the step
    media: Sequence[MultiModalItem]  # that it sees
    following: bool  # it starts at or after the first item


def split_row(media: Sequence[MultiModalItem], positions: range, first: int) -> Iterator[Segment]:
    """Splits a row that has those positions and begins at the step's token `first`.

    A token sees the last item at or before itself, and those directly before that one. Before the first item it sees
    them all, padding included: the models were trained with a mask that is lifted where it would hide everything.
    """
    offsets = [item.span.start for item in media]
    cuts = [positions.start, *(offset for offset in offsets if offset in positions[1:]), positions.stop]
    for start, stop in pairwise(cuts):
        last = sum(offset <= start for offset in offsets)
        earliest = max((index for index in range(1, last) if offsets[index] > media[index - 1].span.stop), default=0)
        tokens = range(first + start - positions.start, first + stop - positions.start)
        yield Segment(tokens, media[earliest:last] or media, following=last > 0)


class CrossKVCache:
    def __init__(self, ops: Ops, hidden_size: int, budget: int) -> None:
        self._device = ops.device
        self._store = Store(ops, hidden_size, budget)
        self._media: dict[int, Sequence[MultiModalItem]] = {}  # by slot

    def of(self, step: Step) -> CrossAttnMetadata | None:
        for slot in step.finished_slots:
            del self._media[slot]
        self._media.update((join.slot, join.media) for join in step.new_requests if join.media)
        found: list[Segment] = []
        first = 0
        for slot, count, end in zip(step.slots, step.query_lens, step.ends, strict=True):
            if media := self._media.get(slot):  # once drafts make `end` inexact, the row is past its media anyway
                found += split_row(media, range(end - count, end), first)
            first += count
        if not found:
            return None
        self._store.begin_step({item.key for each in found for item in each.media})
        marks = [(token, each.following) for each in found for token in each.tokens]
        tokens, following = upload(marks, np.int64, self._device).unbind(1)
        cross_kvs = [
            CrossKV(len(each.tokens), [self._store.source(item, padded=not each.following) for item in each.media])
            for each in found
        ]
        return CrossAttnMetadata(tokens, following[:, None].to(torch.bool), cross_kvs)
