"""Qwen3-Next, a hybrid of linear and full attention."""

from functools import partial
from typing import Annotated, Literal

from msgspec import Meta

from headrace.contract.kv_cache import RECURRENT_CHUNK
from headrace.contract.kv_cache_spec import FullAttentionSpec
from headrace.layers import DeltaShape, FeedForward, GatedAttention, GatedDeltaNet, Linear, OffsetRMSNorm, Scope
from headrace.models.builders import (
    decoder_of,
    dense_mlp,
    gated_shared_expert,
    head_norms,
    pre_norm_layer,
    softmax_moe,
)
from headrace.models.config import Size
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import DecoderLayer
from headrace.models.families.qwen import QwenMoEConfig
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import drop
from headrace.models.mtp import MTPLayer, mtp_layer
from headrace.models.registry import family


class Qwen3NextConfig(QwenMoEConfig, frozen=True, kw_only=True):
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Annotated[int, Meta(ge=1, le=RECURRENT_CHUNK + 1)] = 4  # it reaches back one page at most
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise ValueError(f"{values} linear_num_value_heads cannot share {keys} linear_num_key_heads evenly")
        if self.bidirectional:
            raise ValueError("is_causal is false, but a recurrent layer sees only earlier tokens")

    def is_linear_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "linear_attention"
        return (index + 1) % self.full_attention_interval != 0

    @property
    def delta_shape(self) -> DeltaShape:
        heads = (self.linear_num_key_heads, self.linear_num_value_heads)
        sizes = (self.linear_key_head_dim, self.linear_value_head_dim)
        return DeltaShape(self.hidden_size, *heads, *sizes, self.linear_conv_kernel_dim, self.rms_norm_eps)


def _adapt(checkpoint: Checkpoint, config: Qwen3NextConfig) -> None:
    drop(checkpoint, r"mtp\.")


@family(
    "Qwen3NextForCausalLM",
    adapt=_adapt,
    max_position_embeddings=32768,
    num_key_value_heads=2,
    head_dim=256,
    partial_rotary_factor=0.25,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    norm_topk_prob=True,
)
def qwen3_next(config: Qwen3NextConfig, scope: Scope) -> Decoder:
    """Most layers are Gated DeltaNet, and the others have gated attention. The MoE is Qwen2's."""
    hidden, eps = config.hidden_size, config.rms_norm_eps

    def layer(scope: Scope, index: int) -> DecoderLayer:
        return DecoderLayer(
            OffsetRMSNorm(scope / "input_layernorm", hidden, eps),
            GatedDeltaNet(scope / "linear_attn", config.delta_shape)
            if config.is_linear_attention(index)
            else _attention(config, scope / "self_attn"),
            OffsetRMSNorm(scope / "post_attention_layernorm", hidden, eps),
            _mlp(config, scope / "mlp", index),
        )

    return decoder_of(config, scope, layer, OffsetRMSNorm)


@mtp_layer("Qwen3NextForCausalLM")
def qwen3_next_mtp(config: Qwen3NextConfig, scope: Scope) -> MTPLayer:
    hidden, eps, scope = config.hidden_size, config.rms_norm_eps, scope / "mtp"
    blocks = (lambda scope, _: _attention(config, scope), partial(_mlp, config))
    return MTPLayer(
        OffsetRMSNorm(scope / "pre_fc_norm_embedding", hidden, eps),
        OffsetRMSNorm(scope / "pre_fc_norm_hidden", hidden, eps),
        Linear(scope, {"fc": hidden}, 2 * hidden),
        pre_norm_layer(config, scope / "layers" / 0, 0, *blocks, OffsetRMSNorm),
        OffsetRMSNorm(scope / "norm", hidden, eps),
    )


def _attention(config: Qwen3NextConfig, scope: Scope) -> GatedAttention:
    hidden, bias = config.hidden_size, config.attention_bias
    width, kv_width = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    return GatedAttention(
        Linear(scope, {"q_proj": 2 * width, "k_proj": kv_width, "v_proj": kv_width}, hidden, bias),
        Linear(scope, {"o_proj": hidden}, width, bias),
        FullAttentionSpec(config.kv_heads, config.head_size),
        config.partial_rotary(),
        head_norms=head_norms(config, scope, OffsetRMSNorm),
    )


def _mlp(config: Qwen3NextConfig, scope: Scope, index: int) -> FeedForward:
    if not config.is_sparse(index):
        return dense_mlp(config, scope)
    shared = gated_shared_expert(config, scope, config.shared_expert_intermediate_size)
    return softmax_moe(config, scope, config.norm_topk_prob, shared)
