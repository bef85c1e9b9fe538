"""StableLM."""

from functools import partial
from typing import ClassVar

from headrace.layers import Attention, BiasedLayerNorm, HeadLayerNorms, Scope
from headrace.models.builders import decoder_of, dense_mlp, grouped_attention
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import DecoderLayer, ParallelLayer
from headrace.models.registry import family


class StableLmConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"layer_norm_eps": "rms_norm_eps"}

    use_qkv_bias: bool = False
    qk_layernorm: bool = False
    use_parallel_residual: bool = False


@family(
    "StableLmForCausalLM", max_position_embeddings=4096, num_key_value_heads=32, rms_norm_eps=1e-5,
    partial_rotary_factor=0.25,
)  # fmt: skip
def stablelm(config: StableLmConfig, scope: Scope) -> Decoder:
    """Llama with LayerNorm and partial RoPE. The 12B also has QK LayerNorm and a parallel residual."""
    norm, rotary = partial(BiasedLayerNorm, size=config.hidden_size, eps=config.rms_norm_eps), config.partial_rotary()

    def attention(scope: Scope) -> Attention:
        norms = []
        if config.qk_layernorm:
            gains = [
                scope.vector({f"{name}.norms.{head}.weight": config.head_size for head in range(heads)})
                for name, heads in (("q_layernorm", config.num_attention_heads), ("k_layernorm", config.kv_heads))
            ]
            norms = [HeadLayerNorms(gains, config.rms_norm_eps)]
        return grouped_attention(config, scope, qkv_bias=config.use_qkv_bias, rotary=rotary, adjustments=norms)

    def layer(scope: Scope, index: int) -> DecoderLayer:
        first, mlp = norm(scope / "input_layernorm"), dense_mlp(config, scope / "mlp")
        if config.use_parallel_residual:
            return ParallelLayer(first, attention(scope / "self_attn"), first, mlp)
        return DecoderLayer(first, attention(scope / "self_attn"), norm(scope / "post_attention_layernorm"), mlp)

    return decoder_of(config, scope, layer, BiasedLayerNorm)
