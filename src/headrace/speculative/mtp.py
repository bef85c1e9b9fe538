"""Multi-token prediction (MTP, or NEXTN): drafts with the extra layer in the target's checkpoint."""

import re

import torch
from torch import Tensor

from headrace.layers import RMSNorm, Scope
from headrace.models import Checkpoint, LanguageModel
from headrace.models.loader.weight_mapping import unstack_experts
from headrace.models.mtp import MTPLayer
from headrace.speculative.eagle_layer import EagleBlock, EagleLayer

BORROWED = r".*\.(embed_tokens|shared_head\.head)\."  # its copies of the target's own


class MTP(EagleLayer):
    """It borrows the embedding and the head, and is applied again to its own output for each further draft."""

    def __init__(self, parts: MTPLayer, scope: Scope, target: LanguageModel) -> None:
        self.prefix = next(iter(parts.join.weight.shapes)).rsplit(".", 2)[0] + "."  # of its tensors' names
        self._parts = parts
        self._logits, self.head = target.logits, target.head.weight
        block = EagleBlock(parts.layer.attention, parts.layer.mlp_norm, parts.layer.mlp)
        super().__init__(scope, target.decoder.embedding, block, (target.sizes.layers,))

    def select(self, checkpoint: Checkpoint) -> Checkpoint:
        """Leaves only its own tensors in the target's checkpoint."""
        unstack_experts(checkpoint)
        own = (name for name in checkpoint.tensors if name.startswith(self.prefix) and not re.match(BORROWED, name))
        checkpoint.tensors = {name: checkpoint.tensors[name] for name in own}
        return checkpoint

    def _attention_inputs(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, RMSNorm, Tensor]:
        parts = self._parts
        halves = [parts.token_norm(embeddings), parts.state_norm(states)]
        residual = parts.join(torch.cat(halves[::-1] if parts.state_first else halves, dim=1))
        return residual, parts.layer.attention_norm, residual

    def _state_and_logits(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        state = self._parts.final_norm(residual)
        return state, self._logits(state)
