"""The model interface that the runner uses, and its implementation by a decoder, its weights and an LM head."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from headrace.contract.kv_cache import FullGroup
from headrace.contract.kv_cache_spec import CompressedKVSpec, EncoderOnlyAttentionSpec
from headrace.contract.multimodal import MultiModalSpec
from headrace.contract.step import LengthScaling
from headrace.errors import StartupError
from headrace.layers import (
    CachedAttention,
    KVCacheLayer,
    KVSharingAttention,
    LMHead,
    LoRASelection,
    MatrixWeight,
    MoE,
    Shardable,
    Weight,
)
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.ops import Batch, Ops


class Sizes(NamedTuple):
    vocab: int
    hidden: int
    head: int
    layers: int
    top_k: int = 0  # the experts that are reported for a token in a layer


class Runnable(ABC):
    """What the runner needs of a model. All but `run` and `trial_gemm` work before the weights are allocated."""

    capturable: ClassVar[bool] = True  # a pass never syncs with the host, so a CUDA graph can capture it
    media: MultiModalSpec | None = None  # set if multimodal encoders feed it

    @property
    @abstractmethod
    def ops(self) -> Ops: ...

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @property
    @abstractmethod
    def kv_layers(self) -> Sequence[KVCacheLayer]: ...

    @property
    @abstractmethod
    def weight_bytes(self) -> int: ...

    @property
    @abstractmethod
    def token_macs(self) -> int:
        """Multiply-accumulates (MACs) of the layers' GEMMs, for one token."""

    @property
    @abstractmethod
    def token_activations(self) -> int:
        """A generous bound on the elements that a pass holds at once for one token."""

    @property
    @abstractmethod
    def context_length(self) -> int: ...

    @property
    @abstractmethod
    def length_scaling(self) -> LengthScaling | None: ...

    @abstractmethod
    def run(self, token_ids: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        """A vector for each of the tokens `outputs`."""

    @abstractmethod
    def trial_gemm(self, tokens: int) -> tuple[Callable[[], Tensor], int]:
        """A typical GEMM of the layers, for timing, and its MACs for one token."""

    @property
    def default_context_length(self) -> int:
        return self.context_length

    @property
    def own_kv_layers(self) -> Sequence[KVCacheLayer]:
        """The KV cache layers of this rank's pipeline stage."""
        return self.kv_layers

    @property
    def selection(self) -> LoRASelection:
        return LoRASelection()

    @property
    def encoder_only(self) -> bool:
        return any(isinstance(layer.spec, EncoderOnlyAttentionSpec) for layer in self.kv_layers)

    @property
    def disable_chunking(self) -> bool:
        return False

    @property
    def pair_macs(self) -> int:
        """Attention MACs for one query and one key, over this rank's layers."""
        return sum(layer.pair_macs for layer in self.own_kv_layers)

    @property
    def layer_moes(self) -> dict[int, MoE]:
        """The MoE blocks, by layer index."""
        return {}

    @property
    def moes(self) -> list[MoE]:
        """The layers' MoE blocks, followed by those that implement a gated shared expert."""
        found = list(self.layer_moes.values())
        return found + [each.shared_expert for each in found if isinstance(each.shared_expert, MoE)]

    @property
    def layer_matrices(self) -> list[MatrixWeight]:
        """The layers' weights that Headrace's own GEMM kernels use."""
        return []


class Generative(Runnable):
    @property
    def head_macs(self) -> int:
        return self.sizes.vocab * self.sizes.hidden

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def routed_experts(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Top-k expert ids, [rows, layers * top_k], for `rows` of the last pass's `outputs`."""


@dataclass(frozen=True)
class Model(Runnable):
    config: DecoderConfig
    decoder: Decoder
    weights: list[Weight]
    media: MultiModalSpec | None = field(default=None, kw_only=True)

    @property
    def ops(self) -> Ops:
        return self.decoder.embedding.ops

    @property
    def selection(self) -> LoRASelection:
        return self.decoder.embedding.selection

    def run(self, token_ids: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        with self.selection.of(batch.slots):
            residual = self.decoder.embed(token_ids, batch)
            hidden = self.decoder.forward(residual, batch, self.tokens_to_pool(batch, outputs))
            return self.pool(hidden, batch, outputs)

    def tokens_to_pool(self, batch: Batch, outputs: Tensor) -> Tensor | None:
        """The tokens whose final hidden states `pool` needs, or None for all."""
        return outputs

    def pool(self, hidden: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        """A vector for each of the tokens `outputs`."""
        return hidden

    def trial_gemm(self, tokens: int) -> tuple[Callable[[], Tensor], int]:
        projection, ops = self.attentions[0].qkv, self.ops
        x = torch.randn(tokens, projection.weight.inputs, dtype=ops.activation_dtype, device=ops.device)
        return lambda: projection(x), projection.weight.rows * projection.weight.inputs

    @property
    def sizes(self) -> Sizes:
        config = self.config
        top_k = max((moe.router.rule.top_k for moe in self.layer_moes.values()), default=0)
        return Sizes(config.vocab_size, config.hidden_size, config.head_size, len(self.decoder.layers), top_k)

    @property
    def attentions(self) -> list[CachedAttention]:
        return [attention for layer in self.decoder.layers for attention in layer.attentions]

    @property
    def layer_moes(self) -> dict[int, MoE]:
        return {index: layer.moe for index, layer in enumerate(self.decoder.layers) if layer.moe}

    @property
    def kv_layers(self) -> list[KVCacheLayer]:
        return [layer for attention in self.attentions for layer in attention.kv_layers]

    @property
    def own_kv_layers(self) -> list[KVCacheLayer]:
        layers = (self.decoder.layers[index] for index in self.decoder.own_layers)
        return [each for layer in layers for attention in layer.attentions for each in attention.kv_layers]

    @property
    def pair_macs(self) -> int:
        own = (attention for index in self.decoder.own_layers for attention in self.decoder.layers[index].attentions)
        return super().pair_macs + sum(each.pair_macs for each in own if isinstance(each, KVSharingAttention))

    @property
    def blocks(self) -> list[Shardable]:
        return [self.decoder.embedding, *(block for layer in self.decoder.layers for block in layer.blocks)]

    @property
    def layer_matrices(self) -> list[MatrixWeight]:
        """The matrices with a layer index in their names."""
        matrices = (each for each in self.weights if isinstance(each, MatrixWeight))
        return [each for each in matrices if re.search(r"\.\d+\.", next(iter(each.shapes)))]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def token_macs(self) -> int:
        return sum(each.used * each.outputs * each.inputs for each in self.layer_matrices)

    @property
    def token_activations(self) -> int:
        widest = max(each.used * (each.outputs + each.inputs) for each in self.layer_matrices)
        hidden_copies = 6 + (2 * self.media.depth if self.media else 0)
        return 3 * max(widest, *(each.pair_macs for each in self.attentions)) + hidden_copies * self.config.hidden_size

    @property
    def context_length(self) -> int:
        full_attention = [layer for layer in self.kv_layers if layer.spec.group == FullGroup()] or self.kv_layers
        rotaries = [layer.rotary for layer in full_attention if layer.rotary]
        stretched = min((rotary.rope.stretched_length for rotary in rotaries if rotary.size), default=0)
        return max(self.config.positions, stretched)

    @property
    def length_scaling(self) -> LengthScaling | None:
        scaled = [layer.rotary for layer in self.kv_layers if layer.rotary and layer.rotary.depends_on_length]
        if not scaled:
            return None
        rope, recomputes = scaled[0].rope, scaled[0].recomputes
        # A batch has one set of angles, and it reaches only layers that keep a key for each token.
        if len({(each.rope, each.size) for each in scaled}) > 1:
            raise StartupError(
                f"{rope.rope_type} RoPE scaling is supported for one type of layer, but not for several."
            )
        if any(isinstance(layer.spec, CompressedKVSpec) for layer in self.kv_layers):
            raise StartupError(f"{rope.rope_type} RoPE scaling is not supported with compressed attention. Try yarn.")
        return LengthScaling(rope.original_max_position_embeddings, rope.rope_type == "dynamic", recomputes)


@dataclass(frozen=True)
class LanguageModel(Model, Generative):
    head: LMHead

    @property
    def head_macs(self) -> int:
        return self.head.weight.rows * self.head.weight.inputs

    @property
    def blocks(self) -> list[Shardable]:
        return super().blocks if self.head is self.decoder.embedding else [*super().blocks, self.head]

    def logits(self, hidden: Tensor) -> Tensor:
        scale, cap = self.decoder.logit_scale / (self.decoder.logit_cap or 1), self.decoder.logit_cap
        logits = self.head(hidden if scale == 1 else hidden * scale)
        return logits.tanh_().mul_(cap) if cap else logits

    def routed_experts(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Dense layers give zeros. The last layer ran only for the outputs, so its ids are indexed by output."""
        tokens, top_k, layers = outputs[rows], self.sizes.top_k, self.decoder.layers
        dense = torch.zeros(len(rows), top_k, dtype=torch.int32, device=rows.device)
        topk_ids = [
            layer.moe.topk_ids[rows if layer is layers[-1] else tokens, :top_k] if layer.moe else dense
            for layer in layers
        ]
        return torch.cat(topk_ids, dim=1)
