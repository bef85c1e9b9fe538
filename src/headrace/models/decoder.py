"""The decoder: the embedding, the layer loop and the final norm that all families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from headrace.layers import Embedding
from headrace.models.decoder_layers import Layer
from headrace.ops import Batch


def unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: Sequence[Layer]
    final_norm: Callable[[Tensor], Tensor]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # a logit l then becomes cap * tanh(l / cap)
    streams: int = 1  # residual streams, concatenated; more than 1 with hyper-connections
    embedder: Callable[[Tensor, Batch], Tensor] | None = None  # replaces the plain embedding lookup
    stage: range | None = None  # this rank's layers, under pipeline parallelism

    @property
    def own(self) -> range:
        return self.stage or range(len(self.layers))

    def embed(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Returns the initial residual stream, with multimodal embeddings merged in."""
        embeddings = self.embedder(token_ids, batch) if self.embedder else self.embedding.lookup(token_ids)
        if self.embedding_scale != 1:
            embeddings.mul_(self.embedding_scale)
        if batch.media:
            torch.where(batch.media.present, batch.media.features[:, 0], embeddings, out=embeddings)
        return embeddings if self.streams == 1 else embeddings.repeat(1, self.streams)

    def advance(self, residual: Tensor, batch: Batch, layers: range) -> Tensor:
        """Runs `layers`. After each, adds any deepstack embeddings and saves any of EAGLE's auxiliary hidden states."""
        for depth in range(layers.start + 1, layers.stop + 1):
            residual = self.layers[depth - 1](residual, batch, unchanged)
            if batch.media and depth < batch.media.features.shape[1]:
                residual.add_(batch.media.features[:, depth])
            if batch.aux_hidden_states and depth in batch.aux_hidden_states:
                batch.aux_hidden_states[depth].copy_(residual)
        return residual

    def forward(self, residual: Tensor, batch: Batch, outputs: Tensor | None) -> Tensor:
        """The final hidden states of the tokens `outputs`, or of all if it is None. It overwrites `residual`."""
        keep = unchanged if outputs is None else partial(self._keep, batch, outputs)
        last, aux_hidden = self.layers[-1], (batch.aux_hidden_states or {}).get(len(self.layers))
        if batch.passed is None:
            residual = self.advance(residual, batch, range(len(self.layers) - 1))
            if aux_hidden is None:
                return self.final_norm(last(residual, batch, keep))
            residual = last(residual, batch, unchanged)
        if last.moe and outputs is not None:  # the last layer's top-k ids are indexed by output, not by token
            last.moe.topk_ids[: len(outputs)].copy_(last.moe.topk_ids[outputs])
        return (
            self.final_norm(keep(residual)) if aux_hidden is None else keep(aux_hidden.copy_(self.final_norm(residual)))
        )

    def _keep(self, batch: Batch, outputs: Tensor, x: Tensor) -> Tensor:
        self.embedding.selection.narrow(batch.slots, outputs)
        return self.embedding.ops.gather(x, outputs)

    @property
    def top_k(self) -> int:
        """The number of experts that a token is routed to in a layer, or 0 for a dense model."""
        return max(layer.moe.router.rule.top_k if layer.moe else 0 for layer in self.layers)

    def routed_experts(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Top-k ids, [rows, layers * top_k], for `rows` of the last pass's `outputs`. Dense layers give zeros."""
        tokens, top_k = outputs[rows], self.top_k
        dense = torch.zeros(len(rows), top_k, dtype=torch.int32, device=rows.device)
        topk_ids = [
            layer.moe.topk_ids[rows if layer is self.layers[-1] else tokens, :top_k] if layer.moe else dense
            for layer in self.layers
        ]
        return torch.cat(topk_ids, dim=1)
