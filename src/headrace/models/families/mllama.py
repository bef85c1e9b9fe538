"""The language model of Llama 3.2 Vision (Mllama)."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import CrossAttentionSpec
from headrace.layers import CachedAttention, CrossAttention, Embedding, Linear, RMSNorm, Scope, Shardable
from headrace.models.builders import dense_mlp, grouped_attention, head_norms, pre_norm_layer
from headrace.models.config import Count, DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import Keep, Layer
from headrace.models.registry import family
from headrace.ops import Batch

EXTRA_EMBEDDINGS = 8  # for tokens that the LM head never predicts, such as the image token


class MllamaConfig(DecoderConfig, frozen=True, kw_only=True):
    cross_attention_layers: tuple[Count, ...] = (3, 8, 13, 18, 23, 28, 33, 38)
    tie_word_embeddings: Literal[False] = False


class CrossAttentionLayer:
    """Gated cross-attention to images, and a gated MLP. The tokens of a prompt without images skip the layer."""

    moe = None

    def __init__(self, config: MllamaConfig, scope: Scope) -> None:
        hidden, eps, inner = config.hidden_size, config.rms_norm_eps, scope / "cross_attn"
        query_width, kv_width = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
        self._attention_norm = RMSNorm(scope / "input_layernorm", hidden, eps)
        self._attention = CrossAttention(
            Linear(inner, {"q_proj": query_width}, hidden),
            Linear(inner, {"k_proj": kv_width, "v_proj": kv_width}, hidden),
            Linear(inner, {"o_proj": hidden}, query_width),
            CrossAttentionSpec(config.kv_heads, config.head_size),
            head_norms=head_norms(config, inner),
        )
        self._mlp_norm = RMSNorm(scope / "post_attention_layernorm", hidden, eps)
        self._mlp = dense_mlp(config, scope / "mlp")
        self._gates = scope.vector({"cross_attn_attn_gate": 1, "cross_attn_mlp_gate": 1})
        self.attentions: Sequence[CachedAttention] = [self._attention]
        self.blocks: Sequence[Shardable] = [self._attention, self._mlp]

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        if cross_attn := batch.cross_attn:
            attention_gate, mlp_gate = self._gates.value.tanh()
            attended = self._attention(residual, self._attention_norm, None, cross_attn.batch)
            residual += torch.where(cross_attn.has_items, attended.mul_(attention_gate), 0)
            mixed = self._mlp(residual, self._mlp_norm, None, batch)
            residual += torch.where(cross_attn.after_item, mixed.mul_(mlp_gate), 0)
        return keep(residual)


@family(
    "MllamaForCausalLM", hidden_size=4096, intermediate_size=14336, num_hidden_layers=40, num_attention_heads=32,
    num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=500000.0,
)  # fmt: skip
def mllama(config: MllamaConfig, scope: Scope) -> Decoder:
    """Llama with cross-attention layers between its own."""
    hidden, eps = config.hidden_size, config.rms_norm_eps

    def layer(scope: Scope, index: int) -> Layer:
        if index in config.cross_attention_layers:
            return CrossAttentionLayer(config, scope.fixed)
        return pre_norm_layer(config, scope, index, lambda scope, _: grouped_attention(config, scope))

    return Decoder(
        embedding=Embedding(scope.plain, {"embed_tokens": config.vocab_size + EXTRA_EMBEDDINGS}, hidden),
        layers=[layer(scope / "layers" / index, index) for index in range(config.num_hidden_layers)],
        final_norm=RMSNorm(scope / "norm", hidden, eps),
    )
