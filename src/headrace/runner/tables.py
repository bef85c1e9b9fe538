"""The state of running requests, on the device and indexed by slot."""

from collections.abc import Sequence

import numpy as np
import torch

from headrace.contract.cache import Capacity
from headrace.contract.step import Join, PageWrite, Step
from headrace.ops import Ops
from headrace.ops.transfer import upload


class SlotTables:
    """There is one slot more than requests use. Padding belongs to it, and its page table names only the null page."""

    def __init__(self, ops: Ops, capacity: Capacity) -> None:
        self._device = ops.device
        slots = capacity.slots + 1
        pages = -(-capacity.context // capacity.page_size)
        # After a slot's computed tokens stand the one that was drawn last, and then its drafts.
        self.tokens = ops.zeros((slots, capacity.context + 1 + capacity.drafts), torch.int32)
        self.computed = ops.zeros((slots,), torch.int64)
        self.pages = ops.zeros((len(capacity.groups), slots, pages), torch.int32)

    def join(self, joins: Sequence[Join]) -> None:
        for join in joins:
            self.tokens[join.slot, : len(join.tokens)] = upload(join.tokens, np.int32, self._device)
        slots, computed = upload([(join.slot, join.computed) for join in joins], np.int64, self._device).unbind(1)
        self.computed[slots] = computed

    def write_drafts(self, step: Step) -> None:
        """A row's drafts are its last tokens. Call this before the step's own tokens count as computed."""
        entries = [
            (step.slots[row], offset, token)
            for row, drafts in step.drafts.items()
            for offset, token in enumerate(drafts, step.counts[row] - len(drafts))
        ]
        slots, offsets, tokens = upload(entries, np.int64, self._device).unbind(1)
        self.tokens[slots, self.computed[slots] + offsets] = tokens.int()

    def write_pages(self, writes: Sequence[PageWrite]) -> None:
        _, slots, width = self.pages.shape
        places: list[int] = []
        pages: list[int] = []
        for write in writes:
            first = (write.group * slots + write.slot) * width + write.first
            places += range(first, first + len(write.pages))
            pages += write.pages
        entries = upload((places, pages), np.int64, self._device)
        self.pages.view(-1)[entries[0]] = entries[1].int()
