"""Builders of the usual decoder blocks, under the weight names that most checkpoints use. Families compose them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from headrace.contract.kv_cache_spec import (
    AttentionSpec,
    EncoderOnlyAttentionSpec,
    FullAttentionSpec,
    SlidingWindowSpec,
)
from headrace.errors import StartupError
from headrace.layers import (
    MLP,
    Attention,
    CachedAttention,
    Embedding,
    FeedForward,
    GatedMLP,
    Linear,
    MoE,
    MoERouter,
    RMSNorm,
    Rotary,
    Scope,
    SharedExperts,
)
from headrace.models.config import DecoderConfig, MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import DecoderLayer, Layer
from headrace.ops import RoutingRule, Scoring

CORRECTION_BIAS = "gate.e_score_correction_bias"


def pre_norm_decoder(
    config: DecoderConfig,
    scope: Scope,
    attention: Callable[[Scope, int], CachedAttention],
    mlp: Callable[[Scope, int], FeedForward] | None = None,
    norm: type[RMSNorm] = RMSNorm,
) -> Decoder:
    return decoder_of(config, scope, partial(pre_norm_layer, config, attention=attention, mlp=mlp, norm=norm), norm)


def pre_norm_layer(
    config: DecoderConfig,
    scope: Scope,
    index: int,
    attention: Callable[[Scope, int], CachedAttention],
    mlp: Callable[[Scope, int], FeedForward] | None = None,
    norm: type[RMSNorm] = RMSNorm,
) -> DecoderLayer:
    """`attention` and `mlp` build a block from its scope and the layer index. The default MLP is dense and gated."""
    hidden, eps = config.hidden_size, config.rms_norm_eps
    return DecoderLayer(
        norm(scope / "input_layernorm", hidden, eps),
        attention(scope / "self_attn", index),
        norm(scope / "post_attention_layernorm", hidden, eps),
        mlp(scope / "mlp", index) if mlp else dense_mlp(config, scope / "mlp"),
    )


def decoder_of(
    config: DecoderConfig, scope: Scope, layer: Callable[[Scope, int], Layer], norm: type[RMSNorm] = RMSNorm
) -> Decoder:
    """The token embedding, the layers and the final norm."""
    return Decoder(
        embedding=Embedding(scope.plain, {"embed_tokens": config.vocab_size}, config.hidden_size),
        layers=[layer(scope / "layers" / index, index) for index in range(config.num_hidden_layers)],
        final_norm=norm(scope / "norm", config.hidden_size, config.rms_norm_eps),
    )


def scaled_decoder(
    config: DecoderConfig, scope: Scope, attention: Callable[[Scope, int], CachedAttention],
    mlp: Callable[[Scope, int], FeedForward], *, embeddings: float, blocks: float, logits: float,
) -> Decoder:  # fmt: skip
    """A pre-norm decoder with a multiplier on its embeddings, on each block's output and on its logits.

    The blocks are not changed. Instead the residual stream is kept scaled by 1 / `blocks`, which the norms cancel once
    their epsilon is rescaled to match.
    """
    rescaled = structs.replace(config, rms_norm_eps=config.rms_norm_eps / blocks**2)
    decoder = pre_norm_decoder(rescaled, scope, attention, mlp)
    return replace(decoder, embedding_scale=embeddings / blocks, logit_scale=logits)


def grouped_attention(
    config: DecoderConfig,
    scope: Scope,
    window: int | None = None,
    *,
    chunked: bool = False,
    qkv_bias: bool = False,
    output_bias: bool = False,
    rotary: Rotary | None = None,
    **options: Any,
) -> Attention:
    """GQA with separate q_proj, k_proj and v_proj. `options` are passed to `Attention`."""
    query_width, kv_width = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    return Attention(
        Linear(scope, {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}, config.hidden_size, qkv_bias),
        Linear(scope, {"o_proj": config.hidden_size}, query_width, output_bias),
        _attention_spec(config, window, chunked, config.bidirectional),
        rotary or config.rotary("sliding_attention" if window else "full_attention"),
        **options,
    )


def fused_attention(
    config: DecoderConfig,
    scope: Scope,
    qkv: str,
    output: str,
    window: int | None = None,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    rotary: Rotary | None = None,
    **options: Any,
) -> Attention:
    """GQA whose checkpoint has one fused QKV matrix, named `qkv`. `options` are passed to `Attention`."""
    spec = _attention_spec(config, window)
    hidden, query_width = config.hidden_size, config.num_attention_heads * config.head_size
    return Attention(
        Linear(scope, {qkv: query_width + spec.kv_width}, hidden, qkv_bias),
        Linear(scope, {output: hidden}, query_width, output_bias),
        spec,
        rotary or config.rotary(),
        **options,
    )


def _attention_spec(
    config: DecoderConfig, window: int | None, chunked: bool = False, bidirectional: bool = False
) -> AttentionSpec:
    if bidirectional and window:
        raise StartupError("The config asks for bidirectional attention, which needs a pooling model with no window.")
    if bidirectional:
        return EncoderOnlyAttentionSpec(config.kv_heads, config.head_size)
    if window:
        return SlidingWindowSpec(config.kv_heads, config.head_size, window, chunked)
    return FullAttentionSpec(config.kv_heads, config.head_size)


def head_norms(config: DecoderConfig, scope: Scope, norm: type[RMSNorm] = RMSNorm) -> tuple[RMSNorm, RMSNorm]:
    query, key = (norm(scope / name, config.head_size, config.rms_norm_eps) for name in ("q_norm", "k_norm"))
    return query, key


def dense_mlp(config: DecoderConfig, scope: Scope, bias: bool = False) -> GatedMLP:
    return GatedMLP(scope, config.hidden_size, config.intermediate_size, bias, config.activation)


def fused_mlp(config: DecoderConfig, scope: Scope) -> MLP:
    """A gated MLP whose checkpoint has one fused gate_up_proj."""
    hidden, inner = config.hidden_size, config.intermediate_size
    up, down = Linear(scope, {"gate_up_proj": 2 * inner}, hidden), Linear(scope, {"down_proj": hidden}, inner)
    return MLP(up, down, config.activation, gated=True)


def ungated_mlp(config: DecoderConfig, scope: Scope, up: str, down: str, bias: bool) -> MLP:
    hidden, inner = config.hidden_size, config.intermediate_size
    return MLP(Linear(scope, {up: inner}, hidden, bias), Linear(scope, {down: hidden}, inner, bias), config.activation)


def moe(config: MoEConfig, scope: Scope, router: MoERouter, **options: Any) -> MoE:
    """`options` are passed to `MoE`."""
    names = [f"experts.{index}" for index in range(config.num_experts)]
    return MoE(scope, router, names, config.expert_size, **options)


def shared_expert_moe(
    config: MoEConfig, scope: Scope, rule: RoutingRule, correction_bias: str | None, shared: int
) -> MoE:
    """Every token also goes through `shared` experts, which are stored as one MLP."""
    router = MoERouter(scope, "gate", config.num_experts, config.hidden_size, rule, correction_bias=correction_bias)
    experts = SharedExperts("shared_experts", shared * config.expert_size) if shared else None
    return moe(config, scope, router, shared=experts)


def gated_shared_expert(config: MoEConfig, scope: Scope, size: int) -> MoE | None:
    """A shared expert that is scaled by its own sigmoid gate, as in Qwen2-MoE. None if `size` is 0."""
    if not size:
        return None
    gate = MoERouter(scope, "shared_expert_gate", 1, config.hidden_size, RoutingRule(1, Scoring.SIGMOID))
    return MoE(scope, gate, ["shared_expert"], size)


def softmax_moe(config: MoEConfig, scope: Scope, normalizes: bool, shared: MoE | None = None) -> MoE:
    rule = RoutingRule(config.num_experts_per_tok, normalizes=normalizes)
    return moe(config, scope, MoERouter(scope, "gate", config.num_experts, config.hidden_size, rule), shared=shared)
