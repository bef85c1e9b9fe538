"""Multimodal input buffers: each token's encoder embedding, M-RoPE position and bidirectional attention extent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.contract.kv_cache import EngineLimits
from headrace.contract.multimodal import MODALITIES, MultiModalItem, MultiModalSpec
from headrace.contract.step import Step
from headrace.models import Runnable
from headrace.ops import Batch, MultiModalInputs
from headrace.ops.transfer import stage

# The per-token metadata ("marks") that is sent to the device. All are 0 in a text-only prompt.
AHEAD, SOURCE, MODALITY_MASK, SHIFTS = 0, 1, 2, slice(3, 6)
MARKS = 6

Marks = NDArray[np.int64]


class MarkedPrompt(NamedTuple):
    """A prompt's marks, up to the end of its last multimodal item."""

    marks: Marks  # [MARKS, tokens]
    later: Marks  # [MARKS], for every token after those
    media: Sequence[MultiModalItem]

    @classmethod
    def of(cls, media: Sequence[MultiModalItem], spec: MultiModalSpec) -> "MarkedPrompt":
        marks = np.zeros((MARKS, media[-1].span.stop + 1), np.int64)
        marks[MODALITY_MASK] = sum({1 << MODALITIES.index(item.modality) for item in media})
        for item in media:
            assert item.embeds is not None
            indices, span = item.positions, item.span
            marks[SOURCE, indices] = 1
            if spec.bidirectional:  # within each run of its tokens, since text may stand between an image's crops
                for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
                    marks[AHEAD, run] = run[-1] - run
            if item.embeds.packed_grid:
                # An item's positions count from where it starts, and text goes on after the largest of them.
                grid = np.frombuffer(item.embeds.packed_grid, np.int32).reshape(-1, 3)
                marks[SHIFTS, indices] += grid.T - (indices - span.start)
                marks[SHIFTS, span.stop :] += grid.max() + 1 - len(span)
        return cls(marks[:, :-1], marks[:, -1].copy(), media)

    def vectors(self, start: int, end: int) -> list[NDArray[np.uint8]]:
        """The embeddings of the placeholder tokens between those positions."""
        found = []
        for item in self.media:
            assert item.embeds is not None
            first, last = item.positions.searchsorted((start, end))
            found.append(np.frombuffer(item.embeds.vectors, np.uint8).reshape(len(item.positions), -1)[first:last])
        return found


class MultiModalInputBuffers:
    def __init__(self, model: Runnable, capacity: EngineLimits, spec: MultiModalSpec) -> None:
        ops = model.ops
        self._spec = spec
        self._prompts: dict[int, MarkedPrompt] = {}  # by slot, until their last item is computed
        self._later = np.zeros((MARKS, capacity.slots), np.int64)
        self._marks = ops.zeros((MARKS * capacity.step_tokens,), torch.int64)
        self._marked = False
        width = spec.vector_width or model.sizes.hidden
        # Row 0 stays zero, for text tokens.
        self._embeds = ops.zeros((1 + capacity.step_tokens, spec.depth, width), ops.activation_dtype)
        self._mrope_layer = None
        for layer in model.own_kv_layers:
            if layer.rotary and layer.rotary.axes:
                self._mrope_layer = layer
                self._axes = torch.tensor(2 * layer.rotary.axes, device=ops.device)  # for cosines, and for sines
                break

    def write(self, step: Step, tokens: int) -> None:
        """`tokens` includes the padding."""
        for slot in step.finished_slots:
            self._prompts.pop(slot, None)
            self._later[:, slot] = 0
        for new in step.new_requests:
            if new.media:
                prompt = self._prompts[new.slot] = MarkedPrompt.of(new.media, self._spec)
                self._later[:, new.slot] = prompt.later
        later = self._later[:, step.slots]
        if later.any():
            marks = np.zeros((MARKS, tokens), np.int64)
            marks[:, : sum(step.query_lens)] = later.repeat(step.query_lens, axis=1)
            if self._prompts:
                self._write_prompts(step, marks)
            self._copy(marks, self._marks.view(torch.uint8))
            self._marked = True
        elif self._marked:
            self._marks.zero_()
            self._marked = False

    def add_to(self, batch: Batch) -> Batch:
        """Runs under graph capture."""
        marks = self._marks[: MARKS * len(batch.positions)].view(MARKS, -1)
        angles = None
        if self._mrope_layer:
            positions = (marks[SHIFTS] + batch.positions).index_select(0, self._axes)
            angles = self._mrope_layer.rope_cache.angles.gather(0, positions.T).contiguous()
        embeds = self._embeds.index_select(0, marks[SOURCE])
        mm_inputs = MultiModalInputs(embeds, marks[SOURCE, :, None] > 0, marks[MODALITY_MASK])
        return batch._replace(media=mm_inputs, angles=angles, ahead=marks[AHEAD] if self._spec.bidirectional else None)

    def _write_prompts(self, step: Step, marks: Marks) -> None:
        vectors = []
        first = 0
        for slot, count, end in zip(step.slots, step.query_lens, step.ends, strict=True):
            if prompt := self._prompts.get(slot):
                own = prompt.marks[:, end - count : end]  # no draft is in flight yet, so `end` is exact
                marks[:, first : first + own.shape[1]] = own
                vectors += prompt.vectors(end - count, end)
                if end >= prompt.marks.shape[1]:
                    del self._prompts[slot]
            first += count
        marks[SOURCE] *= marks[SOURCE].cumsum()
        if vectors:
            self._copy(np.concatenate(vectors), self._embeds[1:].view(-1).view(torch.uint8))

    @staticmethod
    def _copy(values: NDArray[np.generic], target: torch.Tensor) -> None:
        raw = stage(values.reshape(-1).view(np.uint8), np.uint8, target.device)
        target[: len(raw)].copy_(raw, non_blocking=target.is_cuda)
