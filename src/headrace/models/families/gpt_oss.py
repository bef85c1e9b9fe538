"""gpt-oss."""

import torch

from headrace.layers import Attention, MoE, MoERouter, Scope
from headrace.layers.rotary import Positive
from headrace.models.builders import grouped_attention, moe, pre_norm_decoder
from headrace.models.config import MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.loader.weight_mapping import unstack_experts
from headrace.models.registry import family
from headrace.ops import Gating, RoutingRule

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(MoEConfig, frozen=True, kw_only=True):
    swiglu_alpha: float = 1.702
    swiglu_limit: Positive = 7.0


@family(
    "GptOssForCausalLM", adapt=lambda checkpoint, _: unstack_experts(checkpoint, transposed=True, interleaved=True),
    max_position_embeddings=131072, num_key_value_heads=8, head_dim=64, sliding_window=128, attention_bias=True,
    rope_theta=1.5e5, rope_parameters=YARN, rms_norm_eps=1e-5,
)  # fmt: skip
def gpt_oss(config: GptOssConfig, scope: Scope) -> Decoder:
    """A sliding window in every other layer, attention sinks, and experts with biases and a clamped SwiGLU."""

    def attention(scope: Scope, index: int) -> Attention:
        default_window = None if index % 2 else config.sliding_window
        window = config.window(index) if config.layer_types else default_window
        sinks = scope.vector({"sinks": config.num_attention_heads}, torch.float32)
        bias = config.attention_bias
        return grouped_attention(config, scope, window, qkv_bias=bias, output_bias=bias, sinks=sinks)

    def mlp(scope: Scope, index: int) -> MoE:
        rule = RoutingRule(config.num_experts_per_tok, normalizes=True)
        router = MoERouter(scope, "router", config.num_experts, config.hidden_size, rule, bias=True)
        return moe(config, scope, router, bias=True, gating=Gating(config.swiglu_alpha, config.swiglu_limit, shift=1))

    return pre_norm_decoder(config, scope, attention, mlp)
