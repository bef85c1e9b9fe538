"""MiniCPM3."""

from headrace.layers import MLAAttention, MLAShape, Scope
from headrace.layers.rotary import Positive
from headrace.models.builders import dense_mlp, scaled_decoder
from headrace.models.config import DecoderConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.registry import family


class MiniCpm3Config(DecoderConfig, frozen=True, kw_only=True):
    q_lora_rank: Size | None = 768
    kv_lora_rank: Size = 256
    qk_nope_head_dim: Size = 64
    qk_rope_head_dim: Size = 32
    v_head_dim: Size | None = None
    scale_emb: float = 12.0
    scale_depth: Positive | None = 1.4
    dim_model_base: Size | None = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_bias:
            raise ValueError("attention_bias is not supported for this architecture")


@family("MiniCPM3ForCausalLM", max_position_embeddings=32768, rms_norm_eps=1e-5, tie_word_embeddings=True)
def minicpm3(config: MiniCpm3Config, scope: Scope) -> Decoder:
    """MLA and a dense MLP, with multipliers that follow from the width and the depth."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    rotary, value_size = config.rotary(size=config.qk_rope_head_dim), config.v_head_dim or hidden // heads
    shape = MLAShape(heads, config.q_lora_rank, config.kv_lora_rank, config.qk_nope_head_dim, value_size)
    scale = rotary.rope.mla_score_gain * (shape.nope_size + rotary.size) ** -0.5
    return scaled_decoder(
        config,
        scope,
        attention=lambda scope, _: MLAAttention(scope, hidden, shape, rotary, scale),
        mlp=lambda scope, _: dense_mlp(config, scope, config.mlp_bias),
        embeddings=config.scale_emb,
        blocks=config.scale_depth / config.num_hidden_layers**0.5 if config.scale_depth else 1,
        logits=(config.dim_model_base or hidden) / hidden,
    )
