"""One stage of a pipeline. The stages form a ring, so a step comes back to the first, which has the head."""

from itertools import accumulate

import torch
from torch import Tensor

from headrace.distributed import Mesh
from headrace.models import Model
from headrace.ops import Batch
from headrace.ops.sizes import round_up

ALIGNMENT = 16  # bytes


class PipelineStage:
    """All that travels lies in one tensor, the baton, with a row for each token."""

    def __init__(self, model: Model, mesh: Mesh, step_tokens: int, taps: tuple[int, ...]) -> None:
        assert mesh.inward and mesh.onward
        self._first = mesh.place.stage == 0
        self._model = model
        self._inward, self._onward = mesh.inward, mesh.onward
        hidden, dtype = model.sizes.hidden, model.ops.activation_dtype
        parts = [
            (torch.int64, 1), (torch.int32, 1), (dtype, model.decoder.streams * hidden), (dtype, len(taps) * hidden),
            *((torch.int32, each.routes) for each in model.layer_moes.values()),
        ]  # fmt: skip
        *firsts, width = accumulate((round_up(dtype.itemsize * count, ALIGNMENT) for dtype, count in parts), initial=0)
        self._baton = model.ops.zeros((step_tokens, width), torch.uint8)
        self._positions, self._token_ids, self._residual, self._tapped, *routes = (
            self._baton.view(dtype)[:, first // dtype.itemsize :][:, :count]
            for first, (dtype, count) in zip(firsts, parts, strict=True)
        )
        self._routes = dict(zip(model.layer_moes, routes, strict=True))
        self._taps = taps

    def receive(self, tokens: int, padded: int) -> None:
        if tokens:
            self._inward.receive(self._baton[:tokens])
        self._baton[tokens:padded].zero_()

    def send(self, tokens: int) -> None:
        if tokens:
            self._onward.send(self._baton[:tokens])

    def tokens(self, count: int) -> tuple[Tensor, Tensor]:
        """The ids and the positions that have arrived. Only the first stage knows which drafts were rejected."""
        return _apart(self._token_ids[:count, 0]), _apart(self._positions[:count, 0])

    def run(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """This gets recorded."""
        model, count = self._model, len(token_ids)
        if self._first:
            self._token_ids[:count, 0].copy_(token_ids)
            self._positions[:count, 0].copy_(batch.positions)
        batch = batch.tapping(self._taps, self._tapped[:count])
        with model.selection.of(batch.slots):
            residual = model.decoder.embed(token_ids, batch) if self._first else _apart(self._residual[:count])
            self._residual[:count].copy_(model.decoder.advance(residual, batch, model.decoder.own))
        for layer, moe in model.layer_moes.items():
            if layer in model.decoder.own:
                self._routes[layer][:count].copy_(moe.chosen[:count])
        return self._baton

    def returned(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Back on the first stage: the batch as all layers have left it, and the taps. This gets recorded."""
        count = len(batch.slots)
        for layer, moe in self._model.layer_moes.items():
            moe.chosen[:count].copy_(self._routes[layer][:count])
        return batch._replace(passed=_apart(self._residual[:count])), _apart(self._tapped[:count])


def _apart(part: Tensor) -> Tensor:
    """`contiguous` would leave a single row where it is."""
    return part.clone(memory_format=torch.contiguous_format)
