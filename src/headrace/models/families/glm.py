"""GLM-4.5 and GLM-4.5V (GLM-4 MoE)."""

from functools import partial
from typing import Any

from headrace.layers import Attention, Scope
from headrace.models.builders import grouped_attention, head_norms, pre_norm_decoder
from headrace.models.decoder import Decoder
from headrace.models.families.deepseek import GroupedMoEConfig, appended_mtp_layer, sigmoid_mlp
from headrace.models.mtp import MTPLayer, mtp_layer
from headrace.models.registry import family

DEFAULTS: dict[str, Any] = {
    "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "first_k_dense_replace": 1,
    "n_shared_experts": 1, "norm_topk_prob": True, "num_nextn_predict_layers": 1,
}  # fmt: skip


class GlmConfig(GroupedMoEConfig, frozen=True, kw_only=True):
    use_qk_norm: bool = False


@family("Glm4MoeForCausalLM", **DEFAULTS, max_position_embeddings=131072)
def glm4_moe(config: GlmConfig, scope: Scope) -> Decoder:
    """DeepSeek-V3's MoE, and grouped-query attention with partial RoPE."""
    return pre_norm_decoder(config, scope, lambda scope, _: _attention(config, scope), partial(sigmoid_mlp, config))


@mtp_layer("Glm4MoeForCausalLM")
def glm4_moe_mtp(config: GlmConfig, scope: Scope) -> MTPLayer:
    return appended_mtp_layer(config, scope, partial(_attention, config))


@family("Glm4vMoeForConditionalGeneration", **DEFAULTS, max_position_embeddings=65536, attention_bias=True)
def glm4v_moe(config: GlmConfig, scope: Scope) -> Decoder:
    """GLM-4.5 with Qwen2-VL's M-RoPE."""
    return glm4_moe(config.with_mrope((8, 12, 12)), scope)


def _attention(config: GlmConfig, scope: Scope) -> Attention:
    norms, rotary = head_norms(config, scope) if config.use_qk_norm else None, config.partial_rotary()
    return grouped_attention(config, scope, qkv_bias=config.attention_bias, rotary=rotary, head_norms=norms)
