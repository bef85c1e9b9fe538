"""Per-token RoPE angles, for the scalings that depend on sequence length (dynamic NTK and LongRoPE)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.layers import KVCacheLayer
from headrace.ops import Batch


class ScaledRope:
    def __init__(self, kv_layers: Sequence[KVCacheLayer], min_lengths: Tensor, context: int) -> None:
        """`min_lengths` has each slot's `NewRequest.rope_length`. The Transformers backend applies RoPE itself."""
        self._min_lengths = min_lengths
        rotaries = (layer.rotary for layer in kv_layers if layer.rotary)
        self._rotary = next((each for each in rotaries if each.depends_on_length), None)
        if self._rotary:
            frequencies = self._rotary.rope.frequencies(self._rotary.size, torch.arange(context + 1))
            self._frequencies = frequencies.to(min_lengths.device)  # [lengths, pairs]

    def add_to(self, batch: Batch) -> Batch:
        """Runs under graph capture."""
        lengths = torch.maximum(self._min_lengths.index_select(0, batch.slots), batch.positions + 1)
        if self._rotary is None:
            return batch._replace(rope_lengths=lengths)
        angles = self._rotary.rope.angles(batch.positions, self._frequencies.index_select(0, lengths))
        return batch._replace(rope_lengths=lengths, angles=angles)
