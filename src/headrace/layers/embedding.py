"""The LM head and the token embedding, sharded over the vocabulary."""

from typing import Any

import torch
from torch import Tensor

from headrace.distributed import Group, Mesh
from headrace.layers.linear import Linear
from headrace.layers.lora import EmbeddingLoRABuffers
from headrace.layers.weights import Scope
from headrace.ops.sizes import ceil_div


class LMHead(Linear):
    """The vocabulary-parallel LM head. Shards are of equal size, so the last may overlap the one before it."""

    shard_constraints = ()

    def __init__(self, scope: Scope, parts: dict[str, int], inputs: int) -> None:
        super().__init__(scope, parts, inputs)
        self.size = self.weight.rows
        self._tp_group: Group | None = None

    def shard(self, mesh: Mesh) -> None:
        if tp_group := mesh.attn_tp_group:
            self._tp_group, each = tp_group, ceil_div(self.size, tp_group.size)
            self._first = min(tp_group.rank * each, self.size - each)
            self.shard_columnwise([range(self._first, self._first + each)])

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        logits = super().__call__(x, **options)
        if self._tp_group is None:
            return logits
        *others, last = self._tp_group.all_gather(logits)
        return torch.cat([*others, last[:, self._tp_group.size * self.weight.rows - self.size :]], dim=1)


class Embedding(LMHead):
    """The vocabulary-parallel token embedding. Called like a `Linear`, it is the tied LM head."""

    def __init__(self, scope: Scope, parts: dict[str, int], inputs: int) -> None:
        super().__init__(scope, parts, inputs)
        self.selection = scope.selection
        self.lookup_lora_buffers: EmbeddingLoRABuffers | None = None

    def lookup(self, token_ids: Tensor) -> Tensor:
        embeddings, lora = self._lookup_base(token_ids), self.lookup_lora_buffers
        return lora.add_lora(embeddings, token_ids) if lora and lora.active else embeddings

    def _lookup_base(self, token_ids: Tensor) -> Tensor:
        if (tp_group := self._tp_group) is None:
            return self.ops.embed(token_ids, self.weight.value)
        rows = self.weight.rows
        found = self.ops.embed((token_ids - self._first).clamp_(0, rows - 1), self.weight.value)
        return tp_group.all_reduce(found.masked_fill_((token_ids // rows != tp_group.rank)[:, None], 0.0))
