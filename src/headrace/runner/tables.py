"""The state of running requests, on the device and indexed by slot."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike

from headrace.contract.cache import Capacity
from headrace.contract.step import Step
from headrace.ops import Ops
from headrace.ops.transfer import upload

ALIGNMENT = 4  # in elements; Triton's kernels are compiled for pointers to 16 bytes


class SlotTables:
    """There is one slot more than requests use. Padding belongs to it, and its page table names only the null page."""

    def __init__(self, ops: Ops, capacity: Capacity) -> None:
        self._device = ops.device
        slots = capacity.slots + 1
        # After a slot's computed tokens stand the one that was drawn last, and then its drafts.
        tokens_shape = (slots, capacity.context + 1 + capacity.drafts)
        pages_shape = (len(capacity.groups), slots, _aligned(-(-capacity.context // capacity.page_size)))
        sizes = [math.prod(pages_shape), 2 * slots, math.prod(tokens_shape)]
        self._memory = ops.zeros((sum(sizes),), torch.int32)  # all in one, so that one copy can write to all
        pages, computed, tokens = self._memory.split(sizes)
        self.pages = pages.view(pages_shape)
        self.computed = computed.view(torch.int64)
        self.tokens = tokens.view(tokens_shape)
        self._computed_at, self._tokens_at = sizes[0], sizes[0] + sizes[1]

    def write(self, step: Step) -> None:
        """Call this before the step's own tokens count as computed."""
        _, slots, width = self.pages.shape
        runs: list[tuple[int, ArrayLike]] = [
            ((write.group * slots + write.slot) * width + write.first, write.pages) for write in step.page_writes
        ]
        for join in step.joins:
            runs.append((self._computed_at + 2 * join.slot, np.array([join.computed], np.int64).view(np.int32)))
            runs.append((self._tokens_at + join.slot * self.tokens.shape[1], join.tokens))
        if runs:
            self._write_runs(runs)
        if step.drafts:
            self._write_drafts(step)

    def _write_runs(self, runs: list[tuple[int, ArrayLike]]) -> None:
        """Each is a place in memory, and the values from there on."""
        values = [np.asarray(each, np.int32) for _, each in runs]
        lengths = np.array([len(each) for each in values])
        places = (np.array([place for place, _ in runs]) - lengths.cumsum() + lengths).repeat(lengths)
        places += np.arange(count := len(places))
        packed = upload(np.concatenate([places.view(np.int32), *values]), np.int32, self._device)
        self._memory.index_copy_(0, packed[: 2 * count].view(torch.int64), packed[2 * count :])

    def _write_drafts(self, step: Step) -> None:
        """A row's drafts are its last tokens."""
        entries = [
            (step.slots[row], offset, token)
            for row, drafts in step.drafts.items()
            for offset, token in enumerate(drafts, step.counts[row] - len(drafts))
        ]
        slots, offsets, tokens = upload(entries, np.int64, self._device).unbind(1)
        self.tokens[slots, self.computed[slots] + offsets] = tokens.int()


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
