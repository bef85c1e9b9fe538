"""Llama 4."""

import torch

from headrace.layers import Attention, FeedForward, GatedMLP, MoERouter, RMSNorm, Scope, SharedExperts
from headrace.models.builders import grouped_attention, moe, pre_norm_decoder
from headrace.models.config import MoEConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename, unstack_experts
from headrace.models.registry import family
from headrace.ops import Batch, Gating, Norm, Qkv, RoutingRule, Scoring


class Llama4Config(MoEConfig, frozen=True, kw_only=True):
    intermediate_size_mlp: Size = 16384
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Size = 1
    use_qk_norm: bool = True
    no_rope_layers: list[int] | None = None  # despite the name, 1 for a layer that has RoPE
    no_rope_layer_interval: Size = 4
    attention_chunk_size: Size | None = 8192
    attn_temperature_tuning: bool | int = True
    floor_scale: Size = 8192
    attn_scale: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(
                f"no_rope_layers has {len(self.no_rope_layers)} entries for {self.num_hidden_layers} layers"
            )

    def is_sparse(self, index: int) -> bool:
        return (
            (index + 1) % self.interleave_moe_layer_step == 0 if self.moe_layers is None else index in self.moe_layers
        )

    def rotates(self, index: int) -> bool:
        return bool(self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval)

    def chunk(self, index: int) -> int | None:
        chunked = self.layer_types[index] == "chunked_attention" if self.layer_types else self.rotates(index)
        return self.attention_chunk_size if chunked else None


class UnitNorm(RMSNorm):
    """An RMSNorm without a weight."""

    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops, self.eps = scope.ops, eps
        self._ones = torch.ones(size, dtype=self.ops.activation_dtype, device=self.ops.device)

    @property
    def value(self) -> Norm:
        return Norm(self._ones, self.eps)


def _adapt(checkpoint: Checkpoint, config: Llama4Config) -> None:
    rename(checkpoint, {r"\.feed_forward\.": ".mlp."})
    unstack_experts(checkpoint, transposed=True)


@family(
    "Llama4ForCausalLM", adapt=_adapt, max_position_embeddings=131072,
    num_key_value_heads=8, head_dim=128, rope_theta=5e5, rms_norm_eps=1e-5, num_experts_per_tok=1,
)  # fmt: skip
def llama4(config: Llama4Config, scope: Scope) -> Decoder:
    """The text model. Most layers have RoPE and chunked attention; the others (NoPE) have full attention."""

    def tune_temperature(qkv: Qkv, batch: Batch) -> None:
        growth = ((batch.positions + 1) // config.floor_scale).float().log1p()
        qkv.queries.mul_((growth * config.attn_scale + 1)[:, None, None])

    def attention(scope: Scope, index: int) -> Attention:
        rotates, chunk, bias = config.rotates(index), config.chunk(index), config.attention_bias
        # Llama 4 applies QK norm after RoPE. A rotation preserves a head's norm, so the order does not matter.
        norm = UnitNorm(scope, config.head_size, config.rms_norm_eps) if rotates and config.use_qk_norm else None
        return grouped_attention(
            config, scope, chunk, chunked=chunk is not None, qkv_bias=bias, output_bias=bias,
            rotary=config.rotary(size=None if rotates else 0)._replace(interleaved=True),
            head_norms=norm and (norm, norm),
            adjustments=[tune_temperature] if config.attn_temperature_tuning and not rotates else [],
        )  # fmt: skip

    def mlp(scope: Scope, index: int) -> FeedForward:
        if not config.is_sparse(index):
            return GatedMLP(scope, config.hidden_size, config.intermediate_size_mlp)
        rule = RoutingRule(config.num_experts_per_tok, Scoring.SIGMOID)
        router = MoERouter(scope, "router", config.num_experts, config.hidden_size, rule)
        shared = SharedExperts("shared_expert", config.expert_size)
        return moe(config, scope, router, shared=shared, gating=Gating(weighs_inputs=True))

    return pre_norm_decoder(config, scope, attention, mlp)
