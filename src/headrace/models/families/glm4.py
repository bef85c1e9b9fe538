"""The dense GLM-4 models, in transformers' checkpoint format."""

from functools import partial
from typing import Any

from headrace.layers import Attention, RMSNorm, Scope
from headrace.models.builders import decoder_of, fused_mlp, grouped_attention, pre_norm_decoder
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import SandwichLayer
from headrace.models.registry import family

DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-7,
    "attention_bias": True, "partial_rotary_factor": 0.5,
}  # fmt: skip


@family("GlmForCausalLM", **DEFAULTS)
def glm(config: DecoderConfig, scope: Scope) -> Decoder:
    """GLM-4: Llama with a fused gate_up_proj and partial, interleaved RoPE."""
    return pre_norm_decoder(
        config, scope, lambda scope, _: _attention(config, scope), lambda scope, _: fused_mlp(config, scope)
    )


@family("Glm4ForCausalLM", **DEFAULTS)
def glm4(config: DecoderConfig, scope: Scope) -> Decoder:
    """GLM-4-0414, which also norms each block's output."""
    norm = partial(RMSNorm, size=config.hidden_size, eps=config.rms_norm_eps)

    def layer(scope: Scope, index: int) -> SandwichLayer:
        return SandwichLayer(
            attention_norm=norm(scope / "input_layernorm"),
            attention=_attention(config, scope / "self_attn"),
            attention_output_norm=norm(scope / "post_self_attn_layernorm"),
            mlp_norm=norm(scope / "post_attention_layernorm"),
            mlp=fused_mlp(config, scope / "mlp"),
            mlp_output_norm=norm(scope / "post_mlp_layernorm"),
        )

    return decoder_of(config, scope, layer)


def _attention(config: DecoderConfig, scope: Scope) -> Attention:
    rotary = config.partial_rotary()._replace(interleaved=True)
    return grouped_attention(config, scope, qkv_bias=config.attention_bias, rotary=rotary)
