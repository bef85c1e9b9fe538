"""DeepSeek-V2, V3, R1, V3.2 and VL2, and Kimi-K2: MLA with grouped top-k MoE."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from headrace.errors import StartupError
from headrace.layers import CachedAttention, FeedForward, Indexer, Linear, MLAAttention, MLAShape, RMSNorm, Scope
from headrace.models.builders import (
    CORRECTION_BIAS,
    dense_mlp,
    grouped_attention,
    pre_norm_decoder,
    pre_norm_layer,
    shared_expert_moe,
)
from headrace.models.config import Count, MoEConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.mtp import MTPLayer, mtp_layer
from headrace.models.registry import family
from headrace.ops import RoutingRule, Scoring

V3_DEFAULTS: dict[str, Any] = {
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
VL2_DEFAULTS: dict[str, Any] = {
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "moe_intermediate_size": 1407,
    "max_position_embeddings": 2048,
}


class GroupedMoEConfig(MoEConfig, frozen=True, kw_only=True):
    first_k_dense_replace: Count = 0
    moe_layer_freq: Literal[1] = 1
    n_shared_experts: Count | None = None
    n_group: Size | None = None
    topk_group: Size | None = None
    routed_scaling_factor: float = 1.0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def is_sparse(self, index: int) -> bool:
        listed = (self.mlp_layer_types or [])[index : index + 1]
        return listed == ["sparse"] if listed else index >= self.first_k_dense_replace


class MLAConfig(GroupedMoEConfig, frozen=True, kw_only=True):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    mla_nope: Literal[False] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_bias or self.mlp_bias:
            raise ValueError("attention_bias and mlp_bias are not supported for this architecture")


class V2Config(MLAConfig, frozen=True, kw_only=True):
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    scoring_func: Literal["softmax"] = "softmax"


class V3Config(MLAConfig, frozen=True, kw_only=True):
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    scoring_func: Literal["sigmoid"] = "sigmoid"


class V32Config(V3Config, frozen=True, kw_only=True):
    q_lora_rank: Size = 1536
    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64
    indexer_rope_interleave: Literal[False] = False
    # With these, SGLang lets some layers reuse the keys that an earlier layer's indexer selected.
    index_topk_freq: Literal[1] | None = None
    index_topk_pattern: None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_head_dim % 2 or self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError(f"index_head_dim must be even and at least qk_rope_head_dim, not {self.index_head_dim}")


class VL2Config(MLAConfig, frozen=True, kw_only=True):
    use_mla: bool = True
    # Without MLA, these sizes are null or 0.
    kv_lora_rank: Size | None = 512  # type: ignore[assignment]
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_mla and not all((self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim)):
            raise ValueError("use_mla needs kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim and v_head_dim")


@family("DeepseekV2ForCausalLM", max_position_embeddings=2048, n_shared_experts=2)
def deepseek_v2(config: V2Config, scope: Scope) -> Decoder:
    """MLA, and after the first dense layers MoE with shared experts and optionally group-limited routing."""
    if config.norm_topk_prob:
        raise StartupError(
            "config.json sets norm_topk_prob, which DeepSeek-V2's code and transformers read differently."
        )
    rule = RoutingRule(config.num_experts_per_tok, scale=config.routed_scaling_factor)
    if config.topk_method == "group_limited_greedy":
        rule = rule._replace(groups=config.n_group or 1, kept_groups=config.topk_group or 1)
    return pre_norm_decoder(
        config,
        scope,
        lambda scope, _: mla_attention(config, scope),
        partial(_mlp, config, rule, None),
    )


@family("DeepseekV3ForCausalLM", **V3_DEFAULTS, max_position_embeddings=4096)
def deepseek_v3(config: V3Config, scope: Scope) -> Decoder:
    """V2 with sigmoid scores and a correction bias. R1 and Kimi-K2 have this architecture too."""
    return pre_norm_decoder(config, scope, lambda scope, _: mla_attention(config, scope), partial(sigmoid_mlp, config))


@family("DeepseekV32ForCausalLM", **V3_DEFAULTS, max_position_embeddings=163840)
def deepseek_v32(config: V32Config, scope: Scope) -> Decoder:
    """V3 with sparse attention: each token attends only to the keys that an indexer selects."""

    def attention(scope: Scope, index: int) -> MLAAttention:
        sizes = (config.hidden_size, config.q_lora_rank, config.index_n_heads, config.index_head_dim)
        indexer = Indexer(scope / "indexer", *sizes, config.rotary(size=config.qk_rope_head_dim), config.index_topk)
        return mla_attention(config, scope, indexer=indexer)

    return pre_norm_decoder(config, scope, attention, partial(sigmoid_mlp, config))


@family("DeepseekVL2ForCausalLM", "DeepseekVLV2ForCausalLM", **VL2_DEFAULTS)
def deepseek_vl2(config: VL2Config, scope: Scope) -> Decoder:
    """The small size is V2. The large one routes as V3 does, and the tiny one attends as Llama does."""
    scoring = Scoring.SIGMOID if config.scoring_func == "sigmoid" else Scoring.SOFTMAX
    top_k, has_bias = config.num_experts_per_tok, config.topk_method == "noaux_tc"
    rule = RoutingRule(top_k, scoring, config.norm_topk_prob and top_k > 1, config.routed_scaling_factor)
    if config.topk_method != "greedy":
        rule = rule._replace(groups=config.n_group or 1, kept_groups=config.topk_group or 1, group_top=1 + has_bias)

    def attention(scope: Scope, index: int) -> CachedAttention:
        return mla_attention(config, scope) if config.use_mla else grouped_attention(config, scope)

    return pre_norm_decoder(
        config, scope, attention, partial(_mlp, config, rule, CORRECTION_BIAS if has_bias else None)
    )


@mtp_layer("DeepseekV3ForCausalLM")
def deepseek_v3_mtp(config: V3Config, scope: Scope) -> MTPLayer:
    return appended_mtp_layer(config, scope, partial(mla_attention, config))


def appended_mtp_layer(
    config: GroupedMoEConfig, scope: Scope, attention: Callable[[Scope], CachedAttention]
) -> MTPLayer:
    """An MTP layer that is numbered after the model's last."""
    hidden, eps, index = config.hidden_size, config.rms_norm_eps, config.num_hidden_layers
    scope = scope / "model" / "layers" / index
    return MTPLayer(
        RMSNorm(scope / "enorm", hidden, eps),
        RMSNorm(scope / "hnorm", hidden, eps),
        Linear(scope, {"eh_proj": hidden}, 2 * hidden),
        pre_norm_layer(config, scope, index, lambda scope, _: attention(scope), partial(sigmoid_mlp, config)),
        RMSNorm(scope / "shared_head" / "norm", hidden, eps),
    )


def mla_attention(
    config: MLAConfig, scope: Scope, query_gain: float = 1, latent_gain: float = 1, indexer: Indexer | None = None
) -> MLAAttention:
    rotary = config.rotary(size=config.qk_rope_head_dim)._replace(interleaved=config.rope_interleave)
    shape = MLAShape(
        config.num_attention_heads, config.q_lora_rank, config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim
    )
    scale = query_gain * rotary.rope.mla_score_gain * (shape.nope_size + rotary.size) ** -0.5
    return MLAAttention(scope, config.hidden_size, shape, rotary, scale, latent_gain, indexer)


def sigmoid_mlp(config: GroupedMoEConfig, scope: Scope, index: int) -> FeedForward:
    rule = RoutingRule(config.num_experts_per_tok, Scoring.SIGMOID, config.norm_topk_prob, config.routed_scaling_factor)
    rule = rule._replace(groups=config.n_group or 1, kept_groups=config.topk_group or 1, group_top=2)
    return _mlp(config, rule, CORRECTION_BIAS, scope, index)


def _mlp(
    config: GroupedMoEConfig, rule: RoutingRule, correction_bias: str | None, scope: Scope, index: int
) -> FeedForward:
    if not config.is_sparse(index):
        return dense_mlp(config, scope)
    return shared_expert_moe(config, scope, rule, correction_bias, config.n_shared_experts or 0)
