"""The layer loop that all decoders share, and the model that puts an embedding before it and a head after."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from headrace.layers import Attention, Embedding, Linear, MatrixWeight, RMSNorm, Weight
from headrace.models.config import DecoderConfig
from headrace.ops import Batch


class DecoderLayer(NamedTuple):
    """Each block reads the residual stream through a norm of its own, and adds to it in place."""

    attention: Attention
    mlp: Callable[[Tensor], None]


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: list[DecoderLayer]
    final_norm: RMSNorm

    def forward(self, embeddings: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        """The last hidden states of the tokens `outputs`. `embeddings` becomes the residual stream."""
        residual = embeddings
        for layer in self.layers:
            layer.attention(residual, batch)
            if layer is self.layers[-1]:  # the other tokens have left their keys, and nothing else of them is read
                residual = self.embedding.ops.gather(residual, outputs)
            layer.mlp(residual)
        return self.final_norm(residual)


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
    def token_multiplies(self) -> int:
        """In the layers' products, for one token."""
        outside = (self.head.weight, self.decoder.embedding.weight)
        return sum(
            each.rows * each.inputs for each in self.weights if isinstance(each, MatrixWeight) and each not in outside
        )

    @property
    def pair_multiplies(self) -> int:
        """In attention, for one query and one key."""
        return sum(2 * attention.output.weight.inputs for attention in self.attentions)

    @property
    def context_length(self) -> int:
        stretched = min(attention.rope.stretched_length for attention in self.attentions)
        return max(self.config.max_position_embeddings, stretched)
