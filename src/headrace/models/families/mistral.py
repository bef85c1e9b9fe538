"""Mistral and Mixtral."""

from functools import partial
from typing import Any

from headrace.layers import Attention, Scope
from headrace.models.builders import grouped_attention, pre_norm_decoder, softmax_moe
from headrace.models.config import DecoderConfig, MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.families.llama import SIZES
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.registry import family

DEFAULTS: dict[str, Any] = SIZES | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
}


@family("MistralForCausalLM", **DEFAULTS, sliding_window=4096)
def mistral(config: DecoderConfig, scope: Scope) -> Decoder:
    """Llama with a sliding window: in every layer, unless the config lists the layers' types."""
    return pre_norm_decoder(config, scope, partial(_attention, config))


def _adapt_mixtral(checkpoint: Checkpoint, config: MoEConfig) -> None:
    projections = {r"\.w1\.": ".gate_proj.", r"\.w3\.": ".up_proj.", r"\.w2\.": ".down_proj."}
    rename(checkpoint, {"block_sparse_moe": "mlp", **projections})


@family(
    "MixtralForCausalLM", adapt=_adapt_mixtral, **DEFAULTS, rope_theta=1e6, rms_norm_eps=1e-5, num_experts_per_tok=2
)
def mixtral(config: MoEConfig, scope: Scope) -> Decoder:
    """Mistral with experts."""
    return pre_norm_decoder(
        config, scope, partial(_attention, config), lambda scope, _: softmax_moe(config, scope, normalizes=True)
    )


def _attention(config: DecoderConfig, scope: Scope, index: int) -> Attention:
    return grouped_attention(
        config, scope, config.window(index) if config.layer_types else config.sliding_window or None
    )
