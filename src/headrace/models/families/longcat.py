"""LongCat-Flash."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

from headrace.layers import CachedAttention, Embedding, MoE, MoERouter, RMSNorm, Scope, Shardable
from headrace.models.builders import dense_mlp, moe
from headrace.models.config import Count, MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import DecoderLayer, Keep
from headrace.models.families.deepseek import MLAConfig, mla_attention
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import drop, unstack_experts
from headrace.models.registry import family
from headrace.ops import Batch, RoutingRule


class LongcatConfig(MLAConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = MoEConfig.SYNONYMS | {
        "num_layers": "num_hidden_layers",
        "ffn_hidden_size": "intermediate_size",
        "expert_ffn_hidden_size": "moe_intermediate_size",
        "moe_topk": "num_experts_per_tok",
    }

    zero_expert_num: Count | None = 256
    zero_expert_type: Literal["identity"] = "identity"
    mla_scale_q_lora: bool = True
    mla_scale_kv_lora: bool = True


class ShortcutLayer(NamedTuple):
    """Shortcut-connected MoE: two dense layers. Experts read the first MLP's input and add after the second."""

    first: DecoderLayer
    second: DecoderLayer
    moe: MoE

    @property
    def attentions(self) -> Sequence[CachedAttention]:
        return [self.first.attention, self.second.attention]

    @property
    def blocks(self) -> Sequence[Shardable]:
        return [*self.first.blocks, *self.second.blocks, self.moe]

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        self.first.attention(residual, self.first.attention_norm, residual, batch)
        shortcut = self.first.mlp_norm(residual)
        self.first.mlp(shortcut, None, residual, batch)
        residual = self.second(residual, batch, keep)
        self.moe(keep(shortcut), None, residual, batch)
        return residual


def _adapt(checkpoint: Checkpoint, config: LongcatConfig) -> None:
    """Some releases of transformers save a gate and an up projection for zero experts too, and never use them."""
    unstack_experts(checkpoint)
    identities = "|".join(str(config.num_experts + index) for index in range(config.zero_expert_num or 0))
    drop(checkpoint, rf".*\.experts\.({identities})\.(gate|up)_proj\.")


@family(
    "LongcatFlashForCausalLM",
    adapt=_adapt,
    max_position_embeddings=131072,
    rope_theta=1e7,
    rms_norm_eps=1e-5,
    routed_scaling_factor=6.0,
)
def longcat_flash(config: LongcatConfig, scope: Scope) -> Decoder:
    """MLA, and MoE with zero experts, which return their input."""
    hidden = config.hidden_size
    query_gain = math.sqrt(hidden / config.q_lora_rank) if config.mla_scale_q_lora and config.q_lora_rank else 1
    latent_gain = math.sqrt(hidden / config.kv_lora_rank) if config.mla_scale_kv_lora else 1

    def half(scope: Scope, index: int) -> DecoderLayer:
        return DecoderLayer(
            RMSNorm(scope / "input_layernorm" / index, hidden, config.rms_norm_eps),
            mla_attention(config, scope / "self_attn" / index, query_gain, latent_gain),
            RMSNorm(scope / "post_attention_layernorm" / index, hidden, config.rms_norm_eps),
            dense_mlp(config, scope / "mlps" / index),
        )

    def layer(scope: Scope) -> ShortcutLayer:
        scored = config.num_experts + (config.zero_expert_num or 0)
        rule = RoutingRule(config.num_experts_per_tok, scale=config.routed_scaling_factor)
        router = MoERouter(
            scope / "mlp" / "router", "classifier", scored, hidden, rule, correction_bias="e_score_correction_bias"
        )
        return ShortcutLayer(half(scope, 0), half(scope, 1), moe(config, scope / "mlp", router))

    return Decoder(
        embedding=Embedding(scope.plain, {"embed_tokens": config.vocab_size}, hidden),
        layers=[layer(scope / "layers" / index) for index in range(config.num_hidden_layers)],
        final_norm=RMSNorm(scope / "norm", hidden, config.rms_norm_eps),
    )
