"""A forward pass in parts: for pipeline stages, and for drafters that read auxiliary hidden states (EAGLE, MTP).

A plain pass is `Model.run`, and needs none of this.
"""

from torch import Tensor

from headrace.models.decoder import Decoder, unchanged
from headrace.models.model import Model
from headrace.ops import Batch

AuxHiddenStates = dict[int, Tensor]
"""Where to save all tokens' hidden states after so many layers. After the last layer, they are normed too."""


def aux_hidden_states(depths: tuple[int, ...], buffer: Tensor) -> AuxHiddenStates:
    """They lie side by side in `buffer`, which is [tokens, depths * hidden size]."""
    return dict(zip(depths, buffer.tensor_split(len(depths), 1), strict=True)) if depths else {}


def run_with_aux(model: Model, token_ids: Tensor, batch: Batch, outputs: Tensor, aux: AuxHiddenStates) -> Tensor:
    """Like `Model.run`, for a model that generates."""
    decoder, count = model.decoder, len(model.decoder.layers)
    with model.selection.of(batch.slots):
        residual = run_layers(decoder, range(count - 1), decoder.embed(token_ids, batch), batch, aux)
        if count in aux:
            return _final_hidden_states(decoder, decoder.layers[-1](residual, batch, unchanged), batch, outputs, aux)
        return decoder.final_norm(decoder.layers[-1](residual, batch, decoder.keep_only(outputs, batch)))


def run_layers(decoder: Decoder, layers: range, residual: Tensor, batch: Batch, aux: AuxHiddenStates) -> Tensor:
    """Runs them for all tokens. It overwrites `residual`."""
    for index in layers:
        residual = decoder.layers[index](residual, batch, unchanged)
        if index + 1 in aux:
            aux[index + 1].copy_(residual)
    return residual


def finish(model: Model, residual: Tensor, batch: Batch, outputs: Tensor, aux: AuxHiddenStates) -> Tensor:
    """What `Model.run` returns, from a residual stream that has been through `run_layers` for every layer."""
    with model.selection.of(batch.slots):
        hidden = _final_hidden_states(model.decoder, residual, batch, model.tokens_to_pool(batch, outputs), aux)
        return model.pool(hidden, batch, outputs)


def _final_hidden_states(
    decoder: Decoder, residual: Tensor, batch: Batch, outputs: Tensor | None, aux: AuxHiddenStates
) -> Tensor:
    """The last layer has run for all tokens. This leaves what it would have, had it run only for `outputs`."""
    keep, moe = decoder.keep_only(outputs, batch), decoder.layers[-1].moe
    if moe and outputs is not None:
        moe.topk_ids[: len(outputs)].copy_(moe.topk_ids[outputs])
    if (saved := aux.get(len(decoder.layers))) is not None:
        return keep(saved.copy_(decoder.final_norm(residual)))
    return decoder.final_norm(keep(residual))
