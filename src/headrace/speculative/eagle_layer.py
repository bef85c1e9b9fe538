"""The draft layer of EAGLE, EAGLE3 and MTP: it reads a token together with the target's hidden state before it.

Their authors count the pair of state i and token i + 1 as entry i. Here it lies at position i + 1, with the last token
that it depends on. Rotary scores do not change under that shift, and position 0, which has no pair, is never seen.
"""

from abc import abstractmethod
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from headrace.contract.kv_cache_spec import FullAttentionSpec, HiddenStateSpec, MLASpec
from headrace.layers import CachedAttention, Embedding, FeedForward, KVCacheLayer, MoE, RMSNorm, Scope
from headrace.ops import Batch, Ops
from headrace.speculative.base import DraftModel


class EagleBlock(NamedTuple):
    attention: CachedAttention
    mlp_norm: RMSNorm
    mlp: FeedForward


class HiddenStateCache(KVCacheLayer):
    """The hidden state at each position, so that a row can start anywhere: after a hit, a chunk or a wrong draft."""

    pair_macs = 0

    def __init__(self, ops: Ops, size: int) -> None:
        super().__init__(ops, HiddenStateSpec(size))

    def write(self, states: Tensor, batch: Batch) -> None:
        self.ops.store(states, self.cache, batch)

    def before(self, batch: Batch) -> Tensor:
        return self.ops.recall(self.cache, batch)


class EagleLayer(DraftModel):
    def __init__(self, scope: Scope, embedding: Embedding, layer: EagleBlock, aux_layers: tuple[int, ...]) -> None:
        assert isinstance(layer.attention.spec, FullAttentionSpec | MLASpec)
        layer.attention.spec = replace(layer.attention.spec, skips_first=True)
        self.ops = scope.ops
        self.weights = scope.declared
        self.blocks = [layer.attention, layer.mlp]
        self.aux_layers = aux_layers
        self._embedding = embedding
        self._layer = layer
        self._states = HiddenStateCache(scope.ops, embedding.weight.inputs)
        self.kv_layers = [layer.attention, self._states]
        moes = (layer.mlp, layer.mlp.shared_expert) if isinstance(layer.mlp, MoE) else ()
        self.moes = [each for each in moes if isinstance(each, MoE)]

    def extend(self, token_ids: Tensor, aux_hidden: Tensor, batch: Batch) -> None:
        self._states.write(self._combine_hidden_states(aux_hidden), batch)
        x, norm, _ = self._read(token_ids, batch)
        self._layer.attention.fill_kv_cache(x, norm, batch)

    def predict(self, token_ids: Tensor, batch: Batch) -> Tensor:
        residual = self._layer.attention(*self._read(token_ids, batch), batch)
        self._layer.mlp(residual, self._layer.mlp_norm, residual, batch)
        state, logits = self._state_and_logits(residual)
        self._states.write(state, batch)
        return logits

    def _read(self, token_ids: Tensor, batch: Batch) -> tuple[Tensor, RMSNorm | None, Tensor]:
        return self._attention_inputs(self._embedding.lookup(token_ids), self._states.before(batch))

    def _combine_hidden_states(self, aux_hidden: Tensor) -> Tensor:
        """From the target's auxiliary hidden states to one state."""
        return aux_hidden

    @abstractmethod
    def _attention_inputs(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, RMSNorm | None, Tensor]:
        """What attention reads, the norm that it reads through, and the residual stream."""

    @abstractmethod
    def _state_and_logits(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The state that stands in for the target's, and the logits."""
