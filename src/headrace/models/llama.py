from collections.abc import Sequence

from headrace.contract.cache import CacheSpec
from headrace.layers import Attention, Embedding, GatedMLP, Linear, RMSNorm, Scope
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder, DecoderLayer
from headrace.models.registry import family


@family("LlamaForCausalLM", max_position_embeddings=2048)
def llama(config: DecoderConfig, scope: Scope) -> Decoder:
    bias = config.attention_bias
    return llama_like(config, scope, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def llama_like(
    config: DecoderConfig,
    scope: Scope,
    *,
    windows: Sequence[int | None] | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norm: bool = False,
) -> Decoder:
    """Pre-norm layers of rotary grouped-query attention and SwiGLU. `windows` has an entry for each layer."""
    hidden, inner, head_size = config.hidden_size, config.intermediate_size, config.head_size
    query_width, kv_width = config.num_attention_heads * head_size, config.kv_heads * head_size

    def norm(scope: Scope, size: int = hidden) -> RMSNorm:
        return RMSNorm(scope, size, config.rms_norm_eps)

    def attention(scope: Scope, input_norm: RMSNorm, window: int | None) -> Attention:
        return Attention(
            norm=input_norm,
            qkv=Linear(scope, {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}, hidden, qkv_bias),
            output=Linear(scope, {"o_proj": hidden}, query_width, output_bias),
            spec=CacheSpec(config.kv_heads, head_size, window),
            rope=config.rope("sliding_attention" if window else "full_attention"),
            head_norms=(norm(scope / "q_norm", head_size), norm(scope / "k_norm", head_size)) if head_norm else None,
        )

    def layer(scope: Scope, window: int | None) -> DecoderLayer:
        return DecoderLayer(
            attention=attention(scope / "self_attn", norm(scope / "input_layernorm"), window),
            mlp=GatedMLP(
                norm=norm(scope / "post_attention_layernorm"),
                gate_up=Linear(scope / "mlp", {"gate_proj": inner, "up_proj": inner}, hidden, mlp_bias),
                down=Linear(scope / "mlp", {"down_proj": hidden}, inner, mlp_bias),
            ),
        )

    windows = windows or [None] * config.num_hidden_layers
    return Decoder(
        embedding=Embedding(scope, {"embed_tokens": config.vocab_size}, hidden),
        layers=[layer(scope / "layers" / index, window or None) for index, window in enumerate(windows)],
        final_norm=norm(scope / "norm"),
    )
