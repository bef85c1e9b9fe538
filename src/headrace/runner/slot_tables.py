"""Slot tables: the page tables, tokens and computed lengths of running requests, on the device and indexed by slot."""

import math
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.contract.kv_cache import EngineLimits
from headrace.contract.step import Step
from headrace.ops import Ops
from headrace.ops.sizes import ceil_div, round_up

ALIGNMENT = 4  # in elements; Triton's kernels are compiled for pointers to 16 bytes


class SlotTables:
    """There is one slot more than requests use. Padding belongs to it, and its page table names only the null page."""

    def __init__(self, ops: Ops, capacity: EngineLimits, has_token_types: bool = False) -> None:
        self.has_token_types = has_token_types
        slots = capacity.slots + 1
        # After a slot's computed tokens come its last sampled token, and then its drafts.
        tokens_shape = (slots, capacity.context + 1 + capacity.drafts)
        widths = [ceil_div(capacity.context, capacity.page_size)] * len(capacity.groups) + [capacity.cross_pages]
        self._widths = [round_up(width, ALIGNMENT) for width in widths]  # of each group's page table
        table_sizes = [slots * width for width in self._widths]
        sizes = [ALIGNMENT, sum(table_sizes), 2 * slots, math.prod(tokens_shape), slots, slots]
        self._memory = ops.zeros((sum(sizes),), torch.int32)  # all in one, so that one scatter can write to all
        # Padding writes to index 0.
        _, pages, computed, tokens, self.rope_lengths, self._type1_starts = self._memory.split(sizes)
        *tables, cross_table = pages.split(table_sizes)
        self.pages = [table.view(slots, -1) for table in tables]  # by `EngineLimits.index`
        self.pages.append(cross_table.unfold(0, self._widths[-1], 1))  # its rows overlap: see `cross_slot`
        self.computed = computed.view(torch.int64)
        self.tokens = tokens.view(tokens_shape)
        pages_at, self._computed_at, self._tokens_at, self._rope_lengths_at, self._type1_starts_at = accumulate(
            sizes[:-1]
        )
        self._tables_at = list(accumulate(table_sizes, initial=pages_at))

    def cross_slot(self, slot: int, first_page: int) -> int:
        """The row of the cross-attention page table that begins at that entry of the slot's."""
        return slot * self._widths[-1] + first_page

    def changes(self, step: Step) -> NDArray[np.int64]:
        """[2, n]: indices into memory, and new values. Apply them before the step's own tokens count as computed."""
        indices: list[int] = []
        values: list[int] = []
        for write in step.page_table_updates:
            first = self._tables_at[write.group] + write.slot * self._widths[write.group] + write.first
            indices += range(first, first + len(write.pages))
            values += write.pages
        for new in step.new_requests:
            indices += (self._computed_at + 2 * new.slot, self._rope_lengths_at + new.slot)  # `computed`: low half
            values += (new.computed, new.rope_length)
            if self.has_token_types:
                indices.append(self._type1_starts_at + new.slot)
                values.append(new.prompt_length - new.num_type1_tokens)
        changes = np.array((indices, values), np.int64)
        prompts = [(new.tokens, self._tokens_at + new.slot * self.tokens.shape[1]) for new in step.new_requests]
        runs = [(np.arange(first, first + len(tokens)), tokens) for tokens, first in prompts]
        return np.concatenate([changes, *runs], axis=1) if runs else changes

    def apply(self, indices: Tensor, values: Tensor) -> None:
        self._memory.index_copy_(0, indices, _lower_halves(values))

    def read_tokens(self, slots: Tensor, positions: Tensor, drafts: Tensor) -> Tensor:
        """First writes the drafts from the host into the table. `drafts` is negative where there is none."""
        token_ids = torch.where(drafts < 0, self.tokens[slots, positions], _lower_halves(drafts))
        self.tokens[slots, positions] = token_ids
        return token_ids

    def read_token_types(self, slots: Tensor, positions: Tensor) -> Tensor:
        return positions.ge(self._type1_starts.index_select(0, slots)).int()


def _lower_halves(words: Tensor) -> Tensor:
    """int64 to int32 with no kernel."""
    return words.view(torch.int32)[::2]
