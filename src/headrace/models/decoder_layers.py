"""Decoder layers: the pre-norm, sandwich-norm, parallel and post-norm arrangements of blocks, and DeepStack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from headrace.layers import CachedAttention, FeedForward, MoE, RMSNorm, Shardable
from headrace.ops import Batch

Keep = Callable[[Tensor], Tensor]


class Layer(Protocol):
    @property
    def attentions(self) -> Sequence[CachedAttention]: ...

    @property
    def moe(self) -> MoE | None: ...

    @property
    def blocks(self) -> Sequence[Shardable]: ...

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        """May overwrite `residual`. After its last attention, `keep` picks the tokens that are still needed."""


@dataclass(frozen=True)
class DecoderLayer:
    """Pre-norm: each block reads the residual stream through its norm."""

    attention_norm: RMSNorm
    attention: CachedAttention
    mlp_norm: RMSNorm
    mlp: FeedForward

    @property
    def attentions(self) -> Sequence[CachedAttention]:
        return [self.attention]

    @property
    def moe(self) -> MoE | None:
        return self.mlp if isinstance(self.mlp, MoE) else None

    @property
    def blocks(self) -> Sequence[Shardable]:
        return [self.attention, self.mlp]

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        self.attention(residual, self.attention_norm, residual, batch)
        residual = keep(residual)
        self.mlp(residual, self.mlp_norm, residual, batch)
        return residual


@dataclass(frozen=True)
class SandwichLayer(DecoderLayer):
    """Sandwich norm: each block's output is normalised too."""

    attention_output_norm: RMSNorm
    mlp_output_norm: RMSNorm

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        self.attention_output_norm(self.attention(residual, self.attention_norm, None, batch), residual=residual)
        residual = keep(residual)
        return self.mlp_output_norm(self.mlp(residual, self.mlp_norm, None, batch), residual=residual)


class ParallelLayer(DecoderLayer):
    """Parallel residual: both blocks read the layer's input. The two norms may be the same object."""

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        x = self.mlp_norm(residual)
        self.attention(
            x if self.attention_norm is self.mlp_norm else self.attention_norm(residual), None, residual, batch
        )
        return self.mlp(keep(x), None, keep(residual), batch)


class PostNormLayer(DecoderLayer):
    """Post-norm: the residual stream is normalised after each block, as in BERT."""

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        residual = self.attention_norm(keep(self.attention(residual, None, residual, batch)), in_place=True)
        return self.mlp_norm(self.mlp(residual, None, residual, batch), in_place=True)


@dataclass(frozen=True)
class DeepStackLayer:
    """Any layer, after which a multimodal token's embedding number `depth` is added, if the encoder gives so many."""

    layer: Layer
    depth: int

    @property
    def attentions(self) -> Sequence[CachedAttention]:
        return self.layer.attentions

    @property
    def moe(self) -> MoE | None:
        return self.layer.moe

    @property
    def blocks(self) -> Sequence[Shardable]:
        return self.layer.blocks

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        residual = self.layer(residual, batch, keep)
        if batch.media and self.depth < batch.media.embeds.shape[1]:
            residual.add_(keep(batch.media.embeds[:, self.depth]))
        return residual
