from dataclasses import replace

from msgspec import structs

from headrace.layers import (
    Attention,
    Scope,
)
from headrace.layers.rotary import Positive
from headrace.models.checkpoint import Checkpoint
from headrace.models.config import MixtureConfig
from headrace.models.decoder import Decoder
from headrace.models.layouts import rename
from headrace.models.parts import grouped_attention, pre_norm_decoder, softmax_mixture
from headrace.models.registry import family


class GraniteMixtureConfig(MixtureConfig, frozen=True, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def _adapt(checkpoint: Checkpoint, config: GraniteMixtureConfig) -> None:
    experts = {r"input_linear\.weight$": "experts.gate_up_proj", r"output_linear\.weight$": "experts.down_proj"}
    rename(checkpoint, {"block_sparse_moe": "mlp", r"router(\.layer)?": "gate", **experts})


@family("GraniteMoeForCausalLM", adapt=_adapt, max_position_embeddings=2048)
def granite_moe(config: GraniteMixtureConfig, scope: Scope) -> Decoder:
    """Mixtral with four multipliers.

    Each block's output is to be multiplied by m. Instead the whole residual stream is kept at 1 / m times its size,
    which only the norms' epsilon can tell.
    """
    bias, stream = config.attention_bias, 1 / config.residual_multiplier

    def attention(scope: Scope, index: int) -> Attention:
        return grouped_attention(config, scope, qkv_bias=bias, output_bias=bias, scale=config.attention_multiplier)

    rescaled = structs.replace(config, rms_norm_eps=config.rms_norm_eps * stream**2)
    decoder = pre_norm_decoder(
        rescaled, scope, attention, lambda scope, _: softmax_mixture(config, scope, normalizes=True)
    )
    return replace(decoder, embedding_scale=config.embedding_multiplier * stream, logit_scale=1 / config.logits_scaling)
