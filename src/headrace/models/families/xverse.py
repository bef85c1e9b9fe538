"""XVERSE MoE."""

from typing import ClassVar

from headrace.layers import Scope
from headrace.models.builders import grouped_attention, pre_norm_decoder, shared_expert_moe
from headrace.models.config import Count, MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.registry import family
from headrace.ops import RoutingRule


class XverseConfig(MoEConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"moe_top_k": "num_experts_per_tok"}

    num_shared_experts: Count | None = None


def _adapt(checkpoint: Checkpoint, config: XverseConfig) -> None:
    rename(checkpoint, {r"\.mlp\.router\.": ".mlp.gate."})


@family("XverseMoeForCausalLM", "XverseForCausalLM", adapt=_adapt, max_position_embeddings=8192, norm_topk_prob=True)
def xverse_moe(config: XverseConfig, scope: Scope) -> Decoder:
    """Mixtral with shared experts. Its remote code normalises the top-k weights, though no config field says so."""
    bias, rule = config.attention_bias, RoutingRule(config.num_experts_per_tok, normalizes=config.norm_topk_prob)
    return pre_norm_decoder(
        config,
        scope,
        attention=lambda scope, _: grouped_attention(config, scope, qkv_bias=bias, output_bias=bias),
        mlp=lambda scope, _: shared_expert_moe(config, scope, rule, None, config.num_shared_experts or 0),
    )
