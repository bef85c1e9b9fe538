"""Grok-1 and Grok-2."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor

from headrace.layers import MoE, MoERouter, RMSNorm, Scope, SharedExperts
from headrace.models.builders import decoder_of, grouped_attention
from headrace.models.config import MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import SandwichLayer
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import join_slices, rename
from headrace.models.registry import family
from headrace.ops import Activation, Batch, Gating, Routes, RoutingRule, ScoreMod


class GrokConfig(MoEConfig, frozen=True, kw_only=True):
    hidden_act: Literal["gelu"] = "gelu"  # type: ignore[assignment]
    embedding_multiplier_scale: float
    output_multiplier_scale: float
    residual_moe: bool = False
    attn_logit_softcapping: float = 30.0
    attn_logit_softcapping_method: Literal["tanh"] = "tanh"
    router_logit_softcapping: Annotated[float, Meta(gt=0)] = 30.0
    final_logit_softcapping: float | None = None
    attn_temperature_len: int = -1
    rope_type: Literal["original"] | None = None  # which leaves the frequencies alone, whatever `scaling_factor` is
    rope_rotate_half_dims: bool = False
    sliding_window_size: Annotated[int, Meta(le=0)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_scaling or (self.rope_parameters or {}).get("factor"):
            raise ValueError("rope_scaling or rope_parameters scales the positions, which Grok does not do")
        if self.attn_temperature_len == 1:
            raise ValueError("attn_temperature_len is the base of a logarithm, and so cannot be 1")


class CappedRouter(MoERouter):
    """A logit z becomes cap * tanh(z / cap). That keeps their order, so it changes the weights and not the choice."""

    def __init__(self, scope: Scope, config: GrokConfig) -> None:
        super().__init__(scope, "gate", config.num_experts, config.hidden_size, RoutingRule(config.num_experts_per_tok))
        self._cap = config.router_logit_softcapping

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> Routes:
        routes, top_k = super().__call__(x, batch, ids), self.rule.top_k
        scores = (self.gate(x).float() / self._cap).tanh_().mul_(self._cap).softmax(1)
        routes.weights[:, :top_k] = scores.gather(1, routes.ids[:, :top_k].clamp(min=0).long())  # padding has -1
        return routes


def _adapt(checkpoint: Checkpoint, config: GrokConfig) -> None:
    join_slices(checkpoint, by_columns=r"\.(w2|down_proj|o_proj)\.")
    rename(checkpoint, {r"\.w1\.": ".gate_proj.", r"\.w3\.": ".up_proj.", r"\.w2\.": ".down_proj."})


@family("Grok1ForCausalLM", adapt=_adapt, head_dim=128, rms_norm_eps=1e-5)
def grok(config: GrokConfig, scope: Scope) -> Decoder:
    """Sandwich norms, GeGLU experts in parallel with a dense MLP, and soft caps on attention, router and final logits.

    Grok divides the sum of the experts and the MLP by sqrt(2). A norm follows, so doubling its epsilon is equivalent.
    """
    hidden, eps = config.hidden_size, config.rms_norm_eps
    rotary = config.rotary(size=config.head_size // 2 if config.rope_rotate_half_dims else None)
    score_mod = ScoreMod(
        cap=max(config.attn_logit_softcapping, 0.0), sharpens_after=max(config.attn_temperature_len, 0)
    )
    gating = Gating(activation=Activation.GELU)
    experts = [f"block_sparse_moe.experts.{index}" for index in range(config.num_experts)]
    dense = SharedExperts("mlp", config.intermediate_size) if config.residual_moe else None

    def layer(scope: Scope, index: int) -> SandwichLayer:
        router = CappedRouter(scope / "block_sparse_moe", config)
        return SandwichLayer(
            attention_norm=RMSNorm(scope / "pre_attn_norm", hidden, eps),
            attention=grouped_attention(config, scope / "self_attn", rotary=rotary, score_mod=score_mod),
            attention_output_norm=RMSNorm(scope / "post_attn_norm", hidden, eps),
            mlp_norm=RMSNorm(scope / "pre_moe_norm", hidden, eps),
            mlp=MoE(scope, router, experts, config.expert_size, shared=dense, gating=gating),
            mlp_output_norm=RMSNorm(scope / "post_moe_norm", hidden, 2 * eps if dense else eps),
        )

    return replace(
        decoder_of(config, scope, layer),
        embedding_scale=config.embedding_multiplier_scale,
        logit_scale=config.output_multiplier_scale,
        logit_cap=max(config.final_logit_softcapping or 0, 0) or None,
    )
