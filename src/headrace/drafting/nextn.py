"""The layer that a checkpoint carries for multi-token prediction."""

import torch
from torch import Tensor

from headrace.drafting.head import Block, Head
from headrace.layers import RMSNorm, Scope
from headrace.models import LanguageModel
from headrace.models.nextn import NextLayer


class NextN(Head):
    """It borrows the embedding and the head, and is applied again to its own output for each further draft."""

    def __init__(self, parts: NextLayer, scope: Scope, target: LanguageModel) -> None:
        self._parts = parts
        self._logits, self.head = target.logits, target.head.weight
        block = Block(parts.layer.attention, parts.layer.mlp_norm, parts.layer.mlp)
        super().__init__(scope, target.decoder.embedding, block, (target.sizes.layers,))

    def _enter(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, RMSNorm, Tensor]:
        parts = self._parts
        halves = [parts.token_norm(embeddings), parts.state_norm(states)]
        residual = parts.join(torch.cat(halves[::-1] if parts.state_first else halves, dim=1))
        return residual, parts.layer.attention_norm, residual

    def _leave(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        state = self._parts.final_norm(residual)
        return state, self._logits(state)
