"""Input buffers: a step's index arrays, packed into one host-to-device copy. Offsets depend only on the shape."""

from functools import lru_cache
from operator import ge
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.contract.kv_cache import EngineLimits
from headrace.contract.step import Step
from headrace.ops import Batch, Ops, SharedPrefixes
from headrace.ops.transfer import stage

KEPT_LAYOUTS = 256

Array = NDArray[np.int64]
NO_CHANGES = np.empty((2, 0), np.int64)


class Shape(NamedTuple):
    tokens: int
    rows: int
    widest: int  # the tokens of the widest row
    outputs: int  # tokens whose last hidden state is needed

    @classmethod
    def of(cls, step: Step) -> "Shape":
        return cls(*step.extent)

    @property
    def changes(self) -> int:
        """How many slot-table updates fit: enough for new pages, and for new prompts that are not chunked."""
        return 2 * self.tokens + 32

    def holds(self, other: "Shape") -> bool:
        return all(map(ge, self, other))


class Sections(NamedTuple):
    """All int64. The two that describe samples have the same offsets for every shape."""

    sample_slots: Tensor
    sample_lags: Tensor  # how many of the row's samples come after it
    token_slots: Tensor
    token_offsets: Tensor  # within the row
    token_drafts: Tensor  # from the host, or -1
    change_indices: Tensor
    change_values: Tensor
    outputs: Tensor  # the tokens that are sampled after, and then those of the prompt spans
    row_slots: Tensor
    row_counts: Tensor
    row_starts: Tensor
    row_order: Tensor
    live_rows: Tensor
    shared: SharedPrefixes


class BufferLayout(NamedTuple):
    firsts: dict[str, int]
    blank: Array  # the contents for a step of nothing but padding
    sections: Sections


class StepInputs:
    def __init__(self, ops: Ops, capacity: EngineLimits) -> None:
        self._capacity = capacity
        largest = self._sizes(Shape(capacity.step_tokens, capacity.slots, 0, capacity.step_tokens))
        self._buffer = ops.zeros((sum(largest.values()) + len(largest),), torch.int64)
        self._layout = lru_cache(KEPT_LAYOUTS)(self._build_layout)

    def sections(self, shape: Shape) -> Sections:
        return self._layout(shape).sections

    def batch(self, token_ids: Tensor, positions: Tensor, shape: Shape) -> Batch:
        inputs = self.sections(shape)
        rows = (inputs.row_starts, inputs.row_order, inputs.live_rows, inputs.shared)
        short_rows = 1 + self._capacity.drafts
        return Batch(inputs.token_slots, positions, *rows, shape.widest, token_ids, short_rows=short_rows)

    def write(self, step: Step, shape: Shape, changes: Array = NO_CHANGES) -> None:
        slots, counts, samples, keys = np.array((step.slots, step.query_lens, step.samples, step.ends), np.int64)
        ends = counts.cumsum()
        starts = ends - counts
        lags = samples.cumsum().repeat(samples)
        lags -= np.arange(1, len(lags) + 1)
        scored = [starts[span.row] + span.first + np.arange(span.count) for span in step.prompt_spans]
        contents = {
            "token_slots": slots.repeat(counts),
            "token_offsets": _offsets(counts),
            "outputs": np.concatenate([(ends - 1).repeat(samples) - lags, *scored]),
            "sample_slots": slots.repeat(samples),
            "sample_lags": lags,
            "row_slots": slots,
            "row_counts": counts,
            "row_starts": starts,
            "change_indices": changes[0],
            "change_values": changes[1],
        }
        if step.shared:
            contents |= _describe_shared(step, starts, counts)
            keys -= contents["row_lengths"]
        contents["row_order"] = (-keys).argsort()

        firsts, blank, _ = self._layout(shape)
        packed = blank.copy()
        packed[firsts["row_starts"] :][: shape.rows + 1] = counts.sum()
        packed[firsts["live_rows"]] = len(slots)
        for name, values in contents.items():
            packed[firsts[name] : firsts[name] + len(values)] = values
        for row, drafts in step.drafts.items():  # they are the row's last tokens
            end = firsts["token_drafts"] + ends[row]
            packed[end - len(drafts) : end] = drafts
        device = self._buffer.device
        self._buffer[: len(packed)].copy_(stage(packed, np.int64, device), non_blocking=device.type == "cuda")

    def _sizes(self, shape: Shape) -> dict[str, int]:
        tokens, rows, _, outputs = shape
        return {
            **dict.fromkeys(("sample_slots", "sample_lags"), self._capacity.step_samples),
            **dict.fromkeys(("token_slots", "token_offsets", "token_drafts"), tokens),
            **dict.fromkeys(("change_indices", "change_values"), shape.changes),
            "outputs": outputs,
            **dict.fromkeys(("row_slots", "row_counts", "row_order", "row_lengths", "row_offsets", "lengths"), rows),
            **dict.fromkeys(("row_starts", "starts"), rows + 1),
            **dict.fromkeys(("live_rows", "live_groups"), 1),
            "tokens": min(tokens, rows + self._capacity.step_drafts),  # only decode rows use cascade attention
        }

    def _build_layout(self, shape: Shape) -> BufferLayout:
        firsts, views, length = {}, {}, 0
        for name, size in self._sizes(shape).items():
            firsts[name], views[name] = length, self._buffer[length : length + size]
            length += size + size % 2  # Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes
        blank = np.zeros(length, np.int64)
        padding = dict.fromkeys(("sample_slots", "token_slots", "row_slots"), self._capacity.slots)
        for name, value in (padding | {"token_drafts": -1}).items():
            blank[firsts[name] :][: len(views[name])] = value
        shared = SharedPrefixes(*(views.pop(name) for name in SharedPrefixes._fields))
        return BufferLayout(firsts, blank, Sections(**views, shared=shared))


def _offsets(counts: Array) -> Array:
    """0 to n - 1 for each count n, one run after the other."""
    firsts: Array = (counts.cumsum() - counts).repeat(counts)
    return np.arange(len(firsts)) - firsts


def _describe_shared(step: Step, row_starts: Array, row_counts: Array) -> dict[str, Array]:
    rows = np.concatenate([prefix.rows for prefix in step.shared])
    sizes, lengths = np.array([(len(prefix.rows), prefix.length) for prefix in step.shared]).T
    counts = row_counts[rows]
    ends = counts.cumsum()
    row_lengths, row_offsets = np.zeros((2, len(row_counts)), np.int64)
    row_lengths[rows], row_offsets[rows] = lengths.repeat(sizes), ends - counts
    return {
        "tokens": row_starts[rows].repeat(counts) + _offsets(counts),
        "starts": np.append(0, ends[sizes.cumsum() - 1]),
        "lengths": lengths,
        "live_groups": np.array([len(sizes)]),
        "row_lengths": row_lengths,
        "row_offsets": row_offsets,
    }
