from headrace.layers import Attention, RMSNorm, Scope, clipping
from headrace.models.config import MixtureConfig
from headrace.models.decoder import Decoder
from headrace.models.parts import grouped_attention, pre_norm_decoder, softmax_mixture
from headrace.models.registry import family
from headrace.ops import Batch, Qkv


class OlmoeConfig(MixtureConfig, frozen=True, kw_only=True):
    clip_qkv: float | None = None


@family("OlmoeForCausalLM", max_position_embeddings=4096, rms_norm_eps=1e-5)
def olmoe(config: OlmoeConfig, scope: Scope) -> Decoder:
    """Llama with experts, and an RMS norm over all queries of a token, and one over all its keys."""

    def attention(scope: Scope, index: int) -> Attention:
        query_norm = RMSNorm(scope / "q_norm", config.num_attention_heads * config.head_size, config.rms_norm_eps)
        key_norm = RMSNorm(scope / "k_norm", config.kv_heads * config.head_size, config.rms_norm_eps)

        def norm(qkv: Qkv, batch: Batch) -> None:
            query_norm(qkv.queries.flatten(1), in_place=True)
            key_norm(qkv.keys.flatten(1), in_place=True)

        bias, adjustments = config.attention_bias, [norm, *clipping(config.clip_qkv)]
        return grouped_attention(config, scope, qkv_bias=bias, output_bias=bias, adjustments=adjustments)

    return pre_norm_decoder(
        config, scope, attention, lambda scope, _: softmax_mixture(config, scope, config.norm_topk_prob)
    )
