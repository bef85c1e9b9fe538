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


def _spans(shape: Shape) -> dict[str, slice]:
    sizes = {"row_slots": shape.rows, "row_counts": shape.rows, "row_starts": shape.rows + 1, "live_rows": 1}
    spans = {}
    first = 0
    for name in Sections._fields:
        size = sizes.get(name, shape.tokens)
        spans[name] = slice(first, first + size)
        first += size + size % 2  # Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes
    return spans


def _length(spans: dict[str, slice]) -> int:
    return int(max(span.stop for span in spans.values()))


class StepInputs:
    def __init__(self, ops: Ops, capacity: Capacity) -> None:
        self._padding_slot = capacity.slots
        size = _length(_spans(Shape(capacity.step_tokens, capacity.slots, 0)))
        self._buffer = ops.zeros((size,), torch.int64)

    def sections(self, shape: Shape) -> Sections:
        return Sections(*(self._buffer[span] for span in _spans(shape).values()))

    def write(self, step: Step, shape: Shape) -> None:
        slots, counts, samples = (np.array(column, np.int64) for column in (step.slots, step.counts, step.samples))
        ends = counts.cumsum()
        tokens = counts.sum()
        lags = np.repeat(samples.cumsum(), samples) - np.arange(1, samples.sum() + 1)
        contents = {
            "token_slots": np.repeat(slots, counts),
            "token_offsets": np.arange(tokens) - np.repeat(ends - counts, counts),
            "sample_tokens": np.repeat(ends - 1, samples) - lags,
            "sample_slots": np.repeat(slots, samples),
            "sample_lags": lags,
            "row_slots": slots,
            "row_counts": counts,
            "row_starts": ends - counts,
            "live_rows": np.array([len(slots)]),
        }
        padding = {"token_slots": self._padding_slot, "row_slots": self._padding_slot, "row_starts": tokens}
        spans = _spans(shape)
        packed = np.zeros(_length(spans), np.int64)
        for name, span in spans.items():
            packed[span] = padding.get(name, 0)
            packed[span][: len(contents[name])] = contents[name]
        device = self._buffer.device
        self._buffer[: len(packed)].copy_(stage(packed, np.int64, device), non_blocking=device.type == "cuda")
