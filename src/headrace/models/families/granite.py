"""Granite and Granite MoE."""

from collections.abc import Callable

from headrace.layers import Attention, FeedForward, Scope
from headrace.layers.rotary import Positive
from headrace.models.builders import dense_mlp, grouped_attention, scaled_decoder, softmax_moe
from headrace.models.config import DecoderConfig, MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.registry import family


class GraniteConfig(DecoderConfig, frozen=True, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class GraniteMoEConfig(MoEConfig, frozen=True, kw_only=True):
    # A Struct can take fields from only one base.
    embedding_multiplier: float = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


@family("GraniteForCausalLM", max_position_embeddings=2048)
def granite(config: GraniteConfig, scope: Scope) -> Decoder:
    """Llama with four multipliers."""
    return _multiplied(config, scope, lambda scope, _: dense_mlp(config, scope, config.mlp_bias))


def _adapt(checkpoint: Checkpoint, config: GraniteMoEConfig) -> None:
    experts = {r"input_linear\.weight$": "experts.gate_up_proj", r"output_linear\.weight$": "experts.down_proj"}
    rename(checkpoint, {"block_sparse_moe": "mlp", r"router(\.layer)?": "gate", **experts})


@family("GraniteMoeForCausalLM", adapt=_adapt, max_position_embeddings=2048)
def granite_moe(config: GraniteMoEConfig, scope: Scope) -> Decoder:
    """Granite with Mixtral's experts."""
    return _multiplied(config, scope, lambda scope, _: softmax_moe(config, scope, normalizes=True))


def _multiplied(
    config: GraniteConfig | GraniteMoEConfig, scope: Scope, mlp: Callable[[Scope, int], FeedForward]
) -> Decoder:
    def attention(scope: Scope, index: int) -> Attention:
        bias = config.attention_bias
        return grouped_attention(config, scope, qkv_bias=bias, output_bias=bias, scale=config.attention_multiplier)

    return scaled_decoder(
        config, scope, attention, mlp,
        embeddings=config.embedding_multiplier, blocks=config.residual_multiplier, logits=1 / config.logits_scaling,
    )  # fmt: skip
