"""Cohere's Command-R."""

from dataclasses import replace
from typing import ClassVar

from headrace.layers import Attention, HeadLayerNorms, LayerNorm, Scope
from headrace.models.builders import decoder_of, dense_mlp, grouped_attention
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import ParallelLayer
from headrace.models.registry import family


class CohereConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"layer_norm_eps": "rms_norm_eps"}

    logit_scale: float = 0.0625
    use_qk_norm: bool | None = False


@family("CohereForCausalLM", max_position_embeddings=8192, rope_theta=5e5, rms_norm_eps=1e-5, tie_word_embeddings=True)
def cohere(config: CohereConfig, scope: Scope) -> Decoder:
    """Command-R: attention and the MLP in parallel after one LayerNorm, with optional QK LayerNorm."""
    bias, rotary = config.attention_bias, config.rotary()._replace(interleaved=True)

    def attention(scope: Scope) -> Attention:
        norms = []
        if config.use_qk_norm:
            heads = {"q_norm.weight": config.num_attention_heads, "k_norm.weight": config.kv_heads}
            gains = [scope.table(name, count, config.head_size) for name, count in heads.items()]
            norms = [HeadLayerNorms(gains, config.rms_norm_eps)]
        return grouped_attention(config, scope, qkv_bias=bias, output_bias=bias, rotary=rotary, adjustments=norms)

    def layer(scope: Scope, index: int) -> ParallelLayer:
        norm = LayerNorm(scope / "input_layernorm", config.hidden_size, config.rms_norm_eps)
        return ParallelLayer(norm, attention(scope / "self_attn"), norm, dense_mlp(config, scope / "mlp"))

    return replace(decoder_of(config, scope, layer, LayerNorm), logit_scale=config.logit_scale)
