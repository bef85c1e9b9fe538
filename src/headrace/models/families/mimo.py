"""MiMo."""

from headrace.layers import Linear, RMSNorm, Scope
from headrace.models.builders import grouped_attention, pre_norm_layer
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.families.qwen import DEFAULTS, qwen2
from headrace.models.mtp import MTPLayer, mtp_layer
from headrace.models.registry import family


@family("MiMoForCausalLM", **DEFAULTS, num_key_value_heads=32)
def mimo(config: DecoderConfig, scope: Scope) -> Decoder:
    """Qwen2, with an MTP layer."""
    return qwen2(config, scope)


@mtp_layer("MiMoForCausalLM")
def mimo_mtp(config: DecoderConfig, scope: Scope) -> MTPLayer:
    hidden, eps, scope = config.hidden_size, config.rms_norm_eps, scope / "model" / "mtp_layers" / 0
    return MTPLayer(
        RMSNorm(scope / "token_layernorm", hidden, eps),
        RMSNorm(scope / "hidden_layernorm", hidden, eps),
        Linear(scope, {"input_proj": hidden}, 2 * hidden),
        pre_norm_layer(config, scope, 0, lambda scope, _: grouped_attention(config, scope, qkv_bias=True)),
        RMSNorm(scope / "final_layernorm", hidden, eps),
        state_first=True,
    )
