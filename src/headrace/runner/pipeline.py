"""A pipeline-parallel stage. The stages form a ring, so a step returns to the first, which has the LM head."""

from itertools import accumulate

import torch
from torch import Tensor

from headrace.distributed import Mesh
from headrace.models import Model
from headrace.ops import Batch
from headrace.ops.sizes import round_up

ALIGNMENT = 16  # bytes


class PipelineStage:
    """Everything that is sent between stages lies in one buffer, with a row for each token."""

    def __init__(self, model: Model, mesh: Mesh, step_tokens: int, aux_layers: tuple[int, ...]) -> None:
        assert mesh.inward and mesh.onward
        self._first = mesh.place.stage == 0
        self._model = model
        self._inward, self._onward = mesh.inward, mesh.onward
        hidden, dtype = model.sizes.hidden, model.ops.activation_dtype
        parts = [
            (torch.int64, 1),
            (torch.int32, 1),
            (dtype, model.decoder.streams * hidden),
            (dtype, len(aux_layers) * hidden),
            *((torch.int32, each.routes) for each in model.layer_moes.values()),
        ]
        *firsts, width = accumulate((round_up(dtype.itemsize * count, ALIGNMENT) for dtype, count in parts), initial=0)
        self._buffer = model.ops.zeros((step_tokens, width), torch.uint8)
        self._positions, self._token_ids, self._residual, self._aux_hidden, *topk_ids = (
            self._buffer.view(dtype)[:, first // dtype.itemsize :][:, :count]
            for first, (dtype, count) in zip(firsts, parts, strict=True)
        )
        self._topk_ids = dict(zip(model.layer_moes, topk_ids, strict=True))
        self._aux_layers = aux_layers

    def receive(self, tokens: int, padded: int) -> None:
        if tokens:
            self._inward.receive(self._buffer[:tokens])
        self._buffer[tokens:padded].zero_()

    def send(self, tokens: int) -> None:
        if tokens:
            self._onward.send(self._buffer[:tokens])

    def tokens(self, count: int) -> tuple[Tensor, Tensor]:
        """The ids and the positions that have arrived. Only the first stage knows which drafts were rejected."""
        return _contiguous_copy(self._token_ids[:count, 0]), _contiguous_copy(self._positions[:count, 0])

    def run(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Runs under graph capture."""
        model, count = self._model, len(token_ids)
        if self._first:
            self._token_ids[:count, 0].copy_(token_ids)
            self._positions[:count, 0].copy_(batch.positions)
        batch = batch.with_aux_hidden_states(self._aux_layers, self._aux_hidden[:count])
        with model.selection.of(batch.slots):
            residual = (
                model.decoder.embed(token_ids, batch) if self._first else _contiguous_copy(self._residual[:count])
            )
            self._residual[:count].copy_(model.decoder.advance(residual, batch, model.decoder.own))
        for layer, moe in model.layer_moes.items():
            if layer in model.decoder.own:
                self._topk_ids[layer][:count].copy_(moe.topk_ids[:count])
        return self._buffer

    def returned(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Back on the first stage: the batch as all layers have left it, and EAGLE's hidden states. Capturable."""
        count = len(batch.slots)
        for layer, moe in self._model.layer_moes.items():
            moe.topk_ids[:count].copy_(self._topk_ids[layer][:count])
        return batch._replace(passed=_contiguous_copy(self._residual[:count])), _contiguous_copy(
            self._aux_hidden[:count]
        )


def _contiguous_copy(part: Tensor) -> Tensor:
    """`contiguous` would leave a single row where it is."""
    return part.clone(memory_format=torch.contiguous_format)
