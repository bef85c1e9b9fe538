"""A step's index arrays, packed into one copy to the device. Where each lies depends on the padded shape alone."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.contract.cache import Capacity
from headrace.contract.step import Step
from headrace.ops import Ops
from headrace.ops.transfer import stage


class Shape(NamedTuple):
    tokens: int
    rows: int
    widest: int  # the tokens of the widest row


class Sections(NamedTuple):
    """All int64. Those that describe samples have room for one at each token."""

    token_slots: Tensor
    token_offsets: Tensor  # within the row
    sample_tokens: Tensor  # the token whose hidden state is sampled
    sample_slots: Tensor
    sample_lags: Tensor  # how many of the row's samples come after it
    row_slots: Tensor
    row_counts: Tensor
    row_starts: Tensor
    live_rows: Tensor


def _spans(shape: Shape) -> list[slice]:
    spans = []
    first = 0
    for size in [*[shape.tokens] * 5, shape.rows, shape.rows, shape.rows + 1, 1]:
        spans.append(slice(first, first + size))
        first += size + size % 2  # Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes
    return spans


class StepInputs:
    def __init__(self, ops: Ops, capacity: Capacity) -> None:
        self._padding_slot = capacity.slots
        size = _spans(Shape(capacity.step_tokens, capacity.slots, 0))[-1].stop
        self._buffer = ops.zeros((size,), torch.int64)

    def sections(self, shape: Shape) -> Sections:
        return Sections(*(self._buffer[span] for span in _spans(shape)))

    def write(self, step: Step, shape: Shape) -> None:
        slots, counts, samples = (np.array(column, np.int64) for column in (step.slots, step.counts, step.samples))
        ends = counts.cumsum()
        tokens = counts.sum()
        lags = np.repeat(samples.cumsum(), samples) - np.arange(1, samples.sum() + 1)
        contents_and_padding = (
            (np.repeat(slots, counts), self._padding_slot),
            (np.arange(tokens) - np.repeat(ends - counts, counts), 0),
            (np.repeat(ends - 1, samples) - lags, 0),
            (np.repeat(slots, samples), 0),
            (lags, 0),
            (slots, self._padding_slot),
            (counts, 0),
            (ends - counts, tokens),
            (slots[:0], len(slots)),
        )
        spans = _spans(shape)
        packed = np.zeros(spans[-1].stop, np.int64)
        for span, (contents, padding) in zip(spans, contents_and_padding, strict=True):
            packed[span] = padding
            packed[span.start : span.start + len(contents)] = contents
        device = self._buffer.device
        self._buffer[: len(packed)].copy_(stage(packed, np.int64, device), non_blocking=device.type == "cuda")
