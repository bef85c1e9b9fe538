"""Qwen2, Qwen2.5 and Qwen3: the dense, MoE and vision-language variants."""

import re
from dataclasses import replace
from typing import Any

from msgspec import structs

from headrace.layers import Attention, FeedForward, Scope
from headrace.models.builders import (
    dense_mlp,
    gated_shared_expert,
    grouped_attention,
    head_norms,
    pre_norm_decoder,
    softmax_moe,
)
from headrace.models.config import Count, DecoderConfig, MoEConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import DeepStackLayer
from headrace.models.families.llama import SIZES
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename, unstack_experts
from headrace.models.registry import family

DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
QWEN2: dict[str, Any] = DEFAULTS | SIZES | {"intermediate_size": 22016}
QWEN2_VL: dict[str, Any] = DEFAULTS | {"max_window_layers": 80, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
QWEN3_VL: dict[str, Any] = DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5}
QWEN3_SECTIONS = (24, 20, 20)


class QwenMoEConfig(MoEConfig, frozen=True, kw_only=True):
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    shared_expert_intermediate_size: Count = 5632
    qkv_bias: bool = True

    def is_sparse(self, index: int) -> bool:
        return index not in (self.mlp_only_layers or ()) and (index + 1) % self.decoder_sparse_step == 0


@family("Qwen2ForCausalLM", **QWEN2, num_key_value_heads=32)
def qwen2(config: DecoderConfig, scope: Scope) -> Decoder:
    """Llama with a bias on queries, keys and values."""

    def attention(scope: Scope, index: int) -> Attention:
        return grouped_attention(
            config, scope, _window(config, index, index >= config.max_window_layers), qkv_bias=True
        )

    return pre_norm_decoder(config, scope, attention)


@family("Qwen3ForCausalLM", **DEFAULTS, num_key_value_heads=32, head_dim=128)
def qwen3(config: DecoderConfig, scope: Scope) -> Decoder:
    """Llama with an RMS norm on each query and key head."""
    return pre_norm_decoder(
        config, scope, lambda scope, index: _normed_attention(config, scope, index, index >= config.max_window_layers)
    )


@family("Qwen2MoeForCausalLM", **DEFAULTS, num_key_value_heads=16)
def qwen2_moe(config: QwenMoEConfig, scope: Scope) -> Decoder:
    """Qwen2 with experts, and a shared one that has a sigmoid gate of its own."""

    def attention(scope: Scope, index: int) -> Attention:
        window = _window(config, index, index % 2 == 0 and index < config.max_window_layers)
        return grouped_attention(config, scope, window, qkv_bias=config.qkv_bias)

    def mlp(scope: Scope, index: int) -> FeedForward:
        if not config.is_sparse(index):
            return dense_mlp(config, scope)
        shared = gated_shared_expert(config, scope, config.shared_expert_intermediate_size)
        return softmax_moe(config, scope, config.norm_topk_prob, shared)

    return pre_norm_decoder(config, scope, attention, mlp)


@family("Qwen3MoeForCausalLM", **DEFAULTS, num_key_value_heads=4)
def qwen3_moe(config: QwenMoEConfig, scope: Scope) -> Decoder:
    """Qwen3 with experts."""

    def mlp(scope: Scope, index: int) -> FeedForward:
        return (
            softmax_moe(config, scope, config.norm_topk_prob) if config.is_sparse(index) else dense_mlp(config, scope)
        )

    return pre_norm_decoder(config, scope, lambda scope, index: _normed_attention(config, scope, index, True), mlp)


@family("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration", **QWEN2_VL, num_key_value_heads=8)
def qwen2_vl(config: DecoderConfig, scope: Scope) -> Decoder:
    """Qwen2 with M-RoPE: some pairs of each head are rotated by a token's row in its image, and some by its column."""
    return qwen2(config.with_mrope((16, 24, 24)), scope)


@family("Qwen3VLForConditionalGeneration", **QWEN3_VL, num_key_value_heads=32, head_dim=128)
def qwen3_vl(config: DecoderConfig, scope: Scope) -> Decoder:
    """Qwen3 with interleaved M-RoPE and DeepStack."""
    return _with_deepstack(qwen3(config.with_mrope(QWEN3_SECTIONS, interleaved=True), scope))


def _transpose_experts(checkpoint: Checkpoint, config: QwenMoEConfig) -> None:
    """The original checkpoint stores experts as [inputs, outputs], and transformers saves them transposed."""
    flipped = {(config.hidden_size, 2 * config.expert_size), (config.expert_size, config.hidden_size)}
    shapes = {stored.shape[1:] for name, stored in checkpoint.tensors.items() if re.search(r"experts\.\w+_proj$", name)}
    # FP8 block scales have their weights' layout, so they are renamed to be unstacked as weights, and then back.
    rename(checkpoint, {r"^(.*\.experts\.\w+_proj)_scale_inv$": r"scales.\1"})
    unstack_experts(checkpoint, transposed=any(shape in flipped and shape[::-1] not in flipped for shape in shapes))
    rename(checkpoint, {r"^scales\.(.*)": r"\1_scale_inv"})


@family("Qwen3VLMoeForConditionalGeneration", adapt=_transpose_experts, **QWEN3_VL, num_key_value_heads=16)
def qwen3_vl_moe(config: QwenMoEConfig, scope: Scope) -> Decoder:
    """Its routers always normalise their weights."""
    config = structs.replace(config, norm_topk_prob=True).with_mrope(QWEN3_SECTIONS, interleaved=True)
    return _with_deepstack(qwen3_moe(config, scope))


def _with_deepstack(decoder: Decoder) -> Decoder:
    return replace(decoder, layers=[DeepStackLayer(layer, depth) for depth, layer in enumerate(decoder.layers, 1)])


def _normed_attention(config: DecoderConfig, scope: Scope, index: int, slides: bool) -> Attention:
    bias, window = config.attention_bias, _window(config, index, slides)
    return grouped_attention(
        config, scope, window, qkv_bias=bias, output_bias=bias, head_norms=head_norms(config, scope)
    )


def _window(config: DecoderConfig, index: int, slides: bool) -> int | None:
    """`slides` is the family's rule for a config that does not list the layers' types."""
    if not config.use_sliding_window:
        return None
    if config.layer_types:
        return config.window(index)
    return (config.sliding_window or None) if slides else None
