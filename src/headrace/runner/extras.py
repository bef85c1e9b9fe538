"""Gathers the final hidden states and routed experts that requests ask for, from the outputs of a forward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.contract.step import PromptSpan, Step
from headrace.ops.transfer import upload


class Gathered(NamedTuple):
    rows: Sequence[int]  # [n], the step's row that each value belongs to; a row's values are in order of position
    values: Tensor  # [n, width]


class OutputGatherer:
    """For one kind of value that each position has."""

    def __init__(self, device: torch.device) -> None:
        self.first_positions: dict[int, int] = {}  # by slot, of the requests that want it
        self._device = device

    def add_request(self, slot: int, first_position: int | None) -> None:
        if first_position is None:
            self.first_positions.pop(slot, None)
        else:
            self.first_positions[slot] = first_position

    def gather(self, step: Step, read: Callable[[Tensor], Tensor]) -> Gathered | None:
        """`read` gives the values at some indices into the pass's outputs."""
        wanted: dict[int, list[int]] = defaultdict(list)  # by row
        for span, position, first in locate_prompt_spans(step):
            if (first_position := self.first_positions.get(step.slots[span.row])) is not None:
                wanted[span.row] += range(first + max(0, first_position - position), first + span.count)
        for row, (first, end) in enumerate(pairwise(accumulate(step.samples, initial=0))):
            if step.slots[row] in self.first_positions:
                wanted[row] += range(first, end)
        pairs = [(row, output) for row, outputs in wanted.items() for output in outputs]
        if not pairs:
            return None
        rows, outputs = zip(*pairs, strict=True)
        return Gathered(rows, read(upload(outputs, np.int64, self._device)))


def locate_prompt_spans(step: Step) -> Iterator[tuple[PromptSpan, int, int]]:
    """Each span, with the position of its first token and that token's index among the pass's outputs."""
    first = sum(step.samples)
    for span in step.prompt_spans:
        yield span, step.ends[span.row] - step.query_lens[span.row] + span.first, first  # exact, within a prompt
        first += span.count
