"""The decoder: the embedding, the layer loop and the final norm that all families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.layers import Embedding
from headrace.models.decoder_layers import Keep, Layer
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
    pp_layers: range | None = None  # this rank's, under pipeline parallelism

    @property
    def own_layers(self) -> range:
        return self.pp_layers or range(len(self.layers))

    def embed(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Returns the initial residual stream, with multimodal embeddings merged in."""
        embeddings = self.embedder(token_ids, batch) if self.embedder else self.embedding.lookup(token_ids)
        if self.embedding_scale != 1:
            embeddings.mul_(self.embedding_scale)
        if batch.media:
            torch.where(batch.media.present, batch.media.embeds[:, 0], embeddings, out=embeddings)
        return embeddings if self.streams == 1 else embeddings.repeat(1, self.streams)

    def forward(self, residual: Tensor, batch: Batch, outputs: Tensor | None) -> Tensor:
        """The final hidden states of the tokens `outputs`, or of all if it is None. It overwrites `residual`."""
        *earlier, last = self.layers
        for layer in earlier:
            residual = layer(residual, batch, unchanged)
        return self.final_norm(last(residual, batch, self.keep_only(outputs, batch)))

    def keep_only(self, outputs: Tensor | None, batch: Batch) -> Keep:
        """What drops the rows of all other tokens, so that the last layer's MLP need not run for them."""
        if outputs is None:
            return unchanged

        def keep(x: Tensor) -> Tensor:
            self.embedding.selection.narrow(batch.slots, outputs)
            return self.embedding.ops.gather(x, outputs)

        return keep
