"""Ling (BailingMoE)."""

from typing import Literal

from headrace.layers import Attention, FeedForward, Scope
from headrace.models.builders import dense_mlp, fused_attention, pre_norm_decoder, shared_expert_moe
from headrace.models.config import Count, MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.families.baichuan import normalize_head
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.registry import family
from headrace.ops import RoutingRule


class LingConfig(MoEConfig, frozen=True, kw_only=True):
    num_shared_experts: Count | None = None
    first_k_dense_replace: Count = 0
    norm_head: bool = False
    use_qkv_bias: bool = False
    use_bias: bool = False
    norm_softmax: bool = False
    # These belong to Ling 2, whose routing differs.
    score_function: Literal["softmax"] | None = None
    n_group: Literal[0, 1] | None = None
    routed_scaling_factor: float = 1.0
    rotary_dim: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, supported in {"use_bias": False, "norm_softmax": False, "routed_scaling_factor": 1}.items():
            if getattr(self, name) != supported:
                raise ValueError(f"{name} is {getattr(self, name)}, and not {supported}")
        if self.rotary_dim not in (None, self.head_size):
            raise ValueError(f"rotary_dim is {self.rotary_dim}, and not the whole head's {self.head_size}")


def _adapt(checkpoint: Checkpoint, config: LingConfig) -> None:
    rename(checkpoint, {r"\bword_embeddings\.": "embed_tokens.", r"\.attention\.": ".self_attn."})
    if config.norm_head:
        normalize_head(checkpoint, config, axis=0)  # over the vocabulary, unlike Baichuan's


@family("BailingMoeForCausalLM", adapt=_adapt, norm_topk_prob=True)
def ling(config: LingConfig, scope: Scope) -> Decoder:
    """Mixtral with shared experts, and a fused QKV projection."""
    top_k = config.num_experts_per_tok
    rule = RoutingRule(top_k, normalizes=config.norm_topk_prob and top_k > 1)

    def attention(scope: Scope, index: int) -> Attention:
        return fused_attention(config, scope, "query_key_value", "dense", qkv_bias=config.use_qkv_bias)

    def mlp(scope: Scope, index: int) -> FeedForward:
        if index < config.first_k_dense_replace:
            return dense_mlp(config, scope)
        return shared_expert_moe(config, scope, rule, None, config.num_shared_experts or 0)

    return pre_norm_decoder(config, scope, attention, mlp)
