"""Llama."""

from typing import Any

from headrace.layers import Scope
from headrace.models.builders import dense_mlp, grouped_attention, pre_norm_decoder
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.registry import family

# A multimodal model's text_config omits the fields that equal these defaults.
SIZES: dict[str, Any] = {
    "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32
}  # fmt: skip


@family("LlamaForCausalLM", **SIZES, max_position_embeddings=2048)
def llama(config: DecoderConfig, scope: Scope) -> Decoder:
    """Pre-norm layers of grouped-query attention with RoPE, and SwiGLU."""
    bias = config.attention_bias
    return pre_norm_decoder(
        config,
        scope,
        attention=lambda scope, _: grouped_attention(config, scope, qkv_bias=bias, output_bias=bias),
        mlp=lambda scope, _: dense_mlp(config, scope, config.mlp_bias),
    )
