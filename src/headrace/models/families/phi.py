"""Phi-3 and Phi-4."""

from headrace.layers import Scope
from headrace.models.builders import fused_attention, fused_mlp, pre_norm_decoder
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.registry import family


@family("Phi3ForCausalLM", max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
def phi3(config: DecoderConfig, scope: Scope) -> Decoder:
    """Mistral with fused projections, and optionally partial RoPE."""
    rotary, window = config.partial_rotary(), config.sliding_window or None
    rotary = rotary._replace(recomputes=rotary.rope.rope_type == "longrope")
    if window and window >= max(config.positions, rotary.rope.stretched_length):  # how long-context configs disable it
        window = None
    return pre_norm_decoder(
        config,
        scope,
        attention=lambda scope, _: fused_attention(config, scope, "qkv_proj", "o_proj", window, rotary=rotary),
        mlp=lambda scope, _: fused_mlp(config, scope),
    )
