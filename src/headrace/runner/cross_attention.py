"""Cross-attention inputs: writes new requests' encoder outputs to their pages, and says which pages each token sees.

The kernels run it as bidirectional attention, in which all tokens of a row see the keys up to the position of its last.
So a row of its batch is a run of tokens with one `EncoderView`, and they get the positions that end at the view's end.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.contract.cross_attention import EncoderLayout, EncoderSequence, EncoderView
from headrace.contract.kv_cache import EngineLimits
from headrace.contract.multimodal import MultiModalItem
from headrace.contract.step import NewRequest, Step
from headrace.layers import CrossAttention
from headrace.models import Runnable
from headrace.ops import MANY_TOKENS, Batch, CrossAttnMetadata, SharedPrefixes
from headrace.ops.sizes import round_up
from headrace.ops.transfer import stage, upload
from headrace.runner.cuda_graphs import powers_of_two
from headrace.runner.slot_tables import SlotTables

# The arrays that are sent to the device. Each has room for one more entry than there are tokens.
SLOTS, POSITIONS, HAS_ITEMS, AFTER_ITEM, STARTS, ORDER, LIVE_ROWS = range(7)
ARRAYS = 7


class CrossAttentionInputs:
    def __init__(self, model: Runnable, capacity: EngineLimits, tables: SlotTables) -> None:
        self._ops = model.ops
        self._hidden_size = model.sizes.hidden
        self._capacity = capacity
        self._tables = tables
        self._layers = [layer for layer in model.own_kv_layers if isinstance(layer, CrossAttention)]
        self._views: dict[int, list[EncoderView]] = {}  # by slot
        self._buffer = self._ops.zeros((ARRAYS * _width(capacity.step_tokens),), torch.int64)
        self.active = False  # whether a row of the last step has items

    def write(self, step: Step, tokens: int) -> None:
        """`tokens` includes the padding. The step's page table updates must have been applied."""
        for slot in step.finished_slots:
            del self._views[slot]
        for request in step.new_requests:
            if request.media:
                self._add(request)
        self.active = not self._views.keys().isdisjoint(step.slots)
        if self.active:
            packed = stage(self._describe(step, tokens).reshape(-1), np.int64, self._ops.device)
            self._buffer[: len(packed)].copy_(packed, non_blocking=self._buffer.is_cuda)

    def metadata(self, batch: Batch) -> CrossAttnMetadata:
        """Runs under graph capture. There may be as many rows as tokens."""
        tokens = len(batch.slots)
        arrays = self._buffer[: ARRAYS * _width(tokens)].view(ARRAYS, -1)
        by_token = arrays[:, :tokens]
        rows = (arrays[STARTS, : tokens + 1], by_token[ORDER], arrays[LIVE_ROWS, :1])
        own = Batch(
            by_token[SLOTS], by_token[POSITIONS], *rows, batch.shared, batch.widest, short_rows=batch.short_rows
        )
        return CrossAttnMetadata(own, by_token[HAS_ITEMS, :, None] > 0, by_token[AFTER_ITEM, :, None] > 0)

    def warm_up(self) -> None:
        """Runs every kernel that `_store` could need, on the null page."""
        most, ops = self._capacity.step_tokens, self._ops
        for rows in (*powers_of_two(min(most, MANY_TOKENS)), most):
            states = ops.zeros((rows, self._hidden_size), ops.activation_dtype)
            self._store(states, self._tables.cross_slot(self._capacity.slots, 0), np.zeros(rows, np.int64))

    def _add(self, request: NewRequest) -> None:
        layout = EncoderLayout.of(request.media, self._capacity.page_size)
        self._views[request.slot] = layout.views
        for sequence in layout.sequences:
            first = request.encoder_writes.get(sequence.pages.start)
            if first is None or not self._layers:
                continue
            slot = self._tables.cross_slot(request.slot, sequence.pages.start)
            states = _encoder_states(request.media, sequence)
            for start in range(first, len(states), self._capacity.step_tokens):  # the working set holds no more
                chunk = upload(states[start : start + self._capacity.step_tokens], np.uint8, self._ops.device)
                self._store(chunk.view(self._ops.activation_dtype), slot, np.arange(start, start + len(chunk)))

    def _store(self, states: Tensor, slot: int, positions: NDArray[np.int64]) -> None:
        count = len(states)
        arrays = (np.full(count, slot), positions, [0, count], [0], [1])
        slots, own_positions, starts, order, live_rows = (upload(each, np.int64, self._ops.device) for each in arrays)
        unshared = SharedPrefixes(*[order[:0]] * len(SharedPrefixes._fields))
        for layer in self._layers:
            layer.store(states, Batch(slots, own_positions, starts, order, live_rows, unshared, count))

    def _describe(self, step: Step, tokens: int) -> NDArray[np.int64]:
        counts, slots, lengths, has_items, after_item = np.array(list(self._rows(step)), np.int64).T
        ends = counts.cumsum()
        arrays = np.zeros((ARRAYS, _width(tokens)), np.int64)
        real = arrays[:, : ends[-1]]
        real[SLOTS] = slots.repeat(counts)
        real[POSITIONS] = np.arange(ends[-1]) + (lengths - ends).repeat(counts)  # negative if a row outgrows its view
        real[HAS_ITEMS] = has_items.repeat(counts)
        real[AFTER_ITEM] = after_item.repeat(counts)
        arrays[STARTS] = ends[-1]
        arrays[STARTS, : len(counts)] = ends - counts
        arrays[ORDER, : len(counts)] = (-lengths).argsort()
        arrays[LIVE_ROWS] = len(counts)
        return arrays

    def _rows(self, step: Step) -> Iterator[tuple[int, int, int, bool, bool]]:
        """For each row: its tokens, its slot, the keys that it sees, and the two flags of `CrossAttnMetadata`."""
        for slot, query_len, end in zip(step.slots, step.query_lens, step.ends, strict=True):
            if slot not in self._views:  # a row cannot see no keys, so it sees one of the null page
                yield query_len, self._tables.cross_slot(self._capacity.slots, 0), 1, False, False
                continue
            for view in self._views[slot]:  # once drafts make `end` inexact, the row is in the last view anyway
                count = min(end, view.positions.stop) - max(end - query_len, view.positions.start)
                if count > 0:
                    yield count, self._tables.cross_slot(slot, view.first_page), view.length, True, view.after_item


def _width(tokens: int) -> int:
    return round_up(tokens + 1, 2)  # Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes


def _encoder_states(media: Sequence[MultiModalItem], sequence: EncoderSequence) -> NDArray[np.uint8]:
    """[the sequence's rows, bytes of a row]"""
    outputs = {}
    for item in media:
        assert item.embeds is not None
        states = np.frombuffer(item.embeds.cross_attn_states, np.uint8)
        outputs[item.key] = states.reshape(item.embeds.cross_attn_length, -1)
    return np.concatenate([outputs[key][rows.start : rows.stop] for key, rows in sequence.slices])
