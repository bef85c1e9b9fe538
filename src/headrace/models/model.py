"""A decoder with its weights, and the head that follows it."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from headrace.layers import (
    CachedAttention,
    CacheReader,
    Linear,
    MatrixWeight,
    Mixture,
    Weight,
)
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.ops import Batch, Ops


@dataclass(frozen=True)
class Model(ABC):
    config: DecoderConfig
    decoder: Decoder
    weights: list[Weight]

    @property
    def ops(self) -> Ops:
        return self.decoder.embedding.ops

    @abstractmethod
    def forward(self, embeddings: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        """A vector for each of the tokens `outputs`."""

    @property
    def whole_prompts(self) -> bool:
        return False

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
        """Those with a layer's number in their names."""
        matrices = (each for each in self.weights if isinstance(each, MatrixWeight))
        return [each for each in matrices if re.search(r"\.\d+\.", next(iter(each.shapes)))]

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
        stretched = min((each.rotary.rope.stretched_length for each in far_seeing if each.rotary.size), default=0)
        return max(self.config.positions, stretched)

    @property
    def default_context_length(self) -> int:
        """A longer context would change the angles of LongRoPE at every position."""
        ropes = (reader.rotary.rope for reader in self.readers)
        return min(
            [self.context_length, *(each.original_max_position_embeddings for each in ropes if each.long_factor)]
        )


@dataclass(frozen=True)
class LanguageModel(Model):
    head: Linear

    def forward(self, embeddings: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        return self.decoder.forward(embeddings, batch, outputs)

    def logits(self, hidden: Tensor) -> Tensor:
        scale, cap = self.decoder.logit_scale / (self.decoder.logit_cap or 1), self.decoder.logit_cap
        logits = self.head(hidden if scale == 1 else hidden * scale)
        return logits.tanh_().mul_(cap) if cap else logits
