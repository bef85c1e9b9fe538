"""The layer loop that all decoders share, and the model that puts an embedding before it and a head after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.layers import (
    CachedAttention,
    CacheReader,
    Embedding,
    FeedForward,
    Linear,
    MatrixWeight,
    Mixture,
    RMSNorm,
    Weight,
)
from headrace.models.config import DecoderConfig
from headrace.ops import Batch

Keep = Callable[[Tensor], Tensor]


class Layer(Protocol):
    @property
    def attentions(self) -> Sequence[CachedAttention]: ...

    @property
    def mixture(self) -> Mixture | None: ...

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        """May overwrite `residual`. After its last attention, `keep` picks the tokens that are still needed."""


class DecoderLayer(NamedTuple):
    attention_norm: RMSNorm
    attention: CachedAttention
    mlp_norm: RMSNorm
    mlp: FeedForward

    @property
    def attentions(self) -> Sequence[CachedAttention]:
        return [self.attention]

    @property
    def mixture(self) -> Mixture | None:
        return self.mlp if isinstance(self.mlp, Mixture) else None

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        self.attention(residual, self.attention_norm, residual, batch)
        residual = keep(residual)
        self.mlp(residual, self.mlp_norm, residual, batch)
        return residual


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: Sequence[Layer]
    final_norm: Callable[[Tensor], Tensor]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    streams: int = 1  # residual ones, side by side

    def embed(self, token_ids: Tensor) -> Tensor:
        embeddings = self.embedding.lookup(token_ids)
        return embeddings if self.embedding_scale == 1 else embeddings.mul_(self.embedding_scale)

    def forward(self, embeddings: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        """The last hidden states of the tokens `outputs`. `embeddings` becomes the residual stream."""
        residual = embeddings if self.streams == 1 else embeddings.repeat(1, self.streams)
        for layer in self.layers[:-1]:
            residual = layer(residual, batch, lambda everything: everything)
        return self.final_norm(self.layers[-1](residual, batch, partial(self.embedding.ops.gather, tokens=outputs)))

    @property
    def top_k(self) -> int:
        """The experts that a token is routed to in a layer, or 0 if there are none."""
        return max(layer.mixture.router.rule.top_k if layer.mixture else 0 for layer in self.layers)

    def routed_experts(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """[rows, layers * top_k], for those of the last pass's `outputs`. A dense layer has zeros."""
        tokens, top_k = outputs[rows], self.top_k
        dense = torch.zeros(len(rows), top_k, dtype=torch.int32, device=rows.device)
        chosen = [
            layer.mixture.chosen[rows if layer is self.layers[-1] else tokens, :top_k] if layer.mixture else dense
            for layer in self.layers
        ]
        return torch.cat(chosen, dim=1)


@dataclass(frozen=True)
class LanguageModel:
    config: DecoderConfig
    decoder: Decoder
    head: Linear
    weights: list[Weight]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden if self.decoder.logit_scale == 1 else hidden * self.decoder.logit_scale)

    @property
    def attentions(self) -> list[CachedAttention]:
        return [attention for layer in self.decoder.layers for attention in layer.attentions]

    @property
    def mixtures(self) -> list[Mixture]:
        """The layers' own, and then those that gate a shared expert."""
        found = [layer.mixture for layer in self.decoder.layers if layer.mixture]
        return found + [each.beside for each in found if isinstance(each.beside, Mixture)]

    @property
    def readers(self) -> list[CacheReader]:
        return [reader for attention in self.attentions for reader in attention.readers]

    @property
    def layer_matrices(self) -> list[MatrixWeight]:
        outside = (self.head.weight, self.decoder.embedding.weight)
        return [each for each in self.weights if isinstance(each, MatrixWeight) and each not in outside]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def token_multiplies(self) -> int:
        """In the layers' products, for one token."""
        return sum(each.used * each.outputs * each.inputs for each in self.layer_matrices)

    @property
    def pair_multiplies(self) -> int:
        """In attention, for one query and one key."""
        return sum(reader.pair_multiplies for reader in self.readers)

    @property
    def token_activations(self) -> int:
        """A generous bound on the elements that a pass holds at once for one token."""
        widest = max(each.used * (each.outputs + each.inputs) for each in self.layer_matrices)
        return 3 * max(widest, *(each.pair_multiplies for each in self.attentions)) + 6 * self.config.hidden_size

    @property
    def context_length(self) -> int:
        far_seeing = [reader for reader in self.readers if not reader.spec.window] or self.readers
        stretched = min(reader.rotary.rope.stretched_length for reader in far_seeing)
        return max(self.config.max_position_embeddings, stretched)
