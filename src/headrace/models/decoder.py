"""The layer loop that all decoders share, and the model that puts an embedding before it and a head after."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from headrace.layers import Attention, Embedding, Linear, RMSNorm, Weight
from headrace.models.config import DecoderConfig
from headrace.ops import Batch


class DecoderLayer(NamedTuple):
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: list[DecoderLayer]
    final_norm: RMSNorm

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """[T, hidden] -> [T, hidden]. `embeddings` becomes the residual stream, and is overwritten."""
        residual, update = embeddings, None
        for layer in self.layers:
            update = layer.attention(layer.attention_norm(residual, update), batch)
            update = layer.mlp(layer.mlp_norm(residual, update))
        return self.final_norm(residual, update)


@dataclass(frozen=True)
class LanguageModel:
    config: DecoderConfig
    decoder: Decoder
    head: Linear
    weights: list[Weight]

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.decoder.layers]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def context_length(self) -> int:
        stretched = min(attention.rope.stretched_length for attention in self.attentions)
        return max(self.config.max_position_embeddings, stretched)
