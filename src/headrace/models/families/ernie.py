"""ERNIE 4.5 MoE."""

from typing import ClassVar, Literal

from headrace.layers import FeedForward, Scope
from headrace.models.builders import CORRECTION_BIAS, dense_mlp, grouped_attention, pre_norm_decoder, shared_expert_moe
from headrace.models.config import Count, MoEConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename, split
from headrace.models.registry import family
from headrace.ops import RoutingRule


class ErnieConfig(MoEConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"moe_num_experts": "num_experts", "moe_k": "num_experts_per_tok"}

    use_bias: Literal[False] = False
    moe_num_shared_experts: Count = 2
    moe_layer_start_index: int = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: Size = 1

    def is_sparse(self, index: int) -> bool:
        last = self.num_hidden_layers if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        return self.moe_layer_start_index <= index <= last and (index + 1) % self.moe_layer_interval == 0


def _adapt(checkpoint: Checkpoint, config: ErnieConfig) -> None:
    rename(checkpoint, {r"(gate\.)?moe_statics\.": "gate."})
    for name, stored in checkpoint.tensors.items():
        if name.endswith("e_score_correction_bias"):
            [checkpoint.tensors[name]] = split(stored, 1, (config.num_experts,))


@family(
    "Ernie4_5_MoeForCausalLM", adapt=_adapt, max_position_embeddings=131072, num_key_value_heads=4, rope_theta=5e5,
    rms_norm_eps=1e-5, tie_word_embeddings=True,
)  # fmt: skip
def ernie_moe(config: ErnieConfig, scope: Scope) -> Decoder:
    """Llama with interleaved RoPE, and MoE with shared experts and a correction bias."""
    rotary = config.rotary()._replace(interleaved=True)

    def mlp(scope: Scope, index: int) -> FeedForward:
        if not config.is_sparse(index):
            return dense_mlp(config, scope)
        rule = RoutingRule(config.num_experts_per_tok, normalizes=True)
        return shared_expert_moe(config, scope, rule, CORRECTION_BIAS, config.moe_num_shared_experts)

    return pre_norm_decoder(config, scope, lambda scope, _: grouped_attention(config, scope, rotary=rotary), mlp)
