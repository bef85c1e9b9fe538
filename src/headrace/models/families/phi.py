from headrace.contract.cache import CacheSpec
from headrace.layers import Attention, Linear, Scope
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.parts import fused_mlp, pre_norm_decoder
from headrace.models.registry import family


@family("Phi3ForCausalLM", max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
def phi3(config: DecoderConfig, scope: Scope) -> Decoder:
    """Phi-3 and Phi-4: Mistral with fused projections, which may turn only a part of each head."""
    hidden, query_width = config.hidden_size, config.num_attention_heads * config.head_size
    rotary, window = config.partial_rotary(), config.sliding_window or None
    if window and window >= max(config.positions, rotary.rope.stretched_length):  # the long models' way to have none
        window = None
    spec = CacheSpec(config.kv_heads, config.head_size, window)

    def attention(scope: Scope, index: int) -> Attention:
        qkv = Linear(scope, {"qkv_proj": query_width + spec.entry_elements}, hidden)
        return Attention(qkv, Linear(scope, {"o_proj": hidden}, query_width), spec, rotary)

    return pre_norm_decoder(config, scope, attention, lambda scope, _: fused_mlp(config, scope))
