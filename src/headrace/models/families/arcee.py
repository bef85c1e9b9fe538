"""Arcee (AFM)."""

from headrace.layers import Scope
from headrace.models.builders import grouped_attention, pre_norm_decoder, ungated_mlp
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.registry import family


@family("ArceeForCausalLM", max_position_embeddings=4096, hidden_act="relu2", rms_norm_eps=1e-5)
def arcee(config: DecoderConfig, scope: Scope) -> Decoder:
    """Llama with an ungated MLP."""
    bias = config.attention_bias
    return pre_norm_decoder(
        config,
        scope,
        attention=lambda scope, _: grouped_attention(config, scope, qkv_bias=bias, output_bias=bias),
        mlp=lambda scope, _: ungated_mlp(config, scope, "up_proj", "down_proj", config.mlp_bias),
    )
