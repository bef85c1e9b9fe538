"""Persimmon."""

from typing import ClassVar

from torch import Tensor

from headrace.contract.kv_cache_spec import FullAttentionSpec
from headrace.layers import MLP, Attention, BiasedLayerNorm, HeadLayerNorms, Linear, Scope
from headrace.layers.sharding import OwnHeads, stretch
from headrace.models.builders import pre_norm_decoder, ungated_mlp
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.registry import family
from headrace.ops import Qkv


class PersimmonConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"layer_norm_eps": "rms_norm_eps"}

    qk_layernorm: bool = True


class HeadByHeadAttention(Attention):
    """Its projection gives one head's query, key and value, and then the next head's."""

    def _split(self, fused: Tensor) -> Qkv:
        return Qkv(*fused.unflatten(1, (-1, 3, self.spec.head_size)).unbind(2))

    def _rows_of(self, own: OwnHeads) -> list[range]:
        return [stretch(own.kv, 3 * self.spec.head_size)]


def _adapt(checkpoint: Checkpoint, config: PersimmonConfig) -> None:
    rename(checkpoint, {r"(^|\.)final_layernorm\.": r"\1norm."})


@family(
    "PersimmonForCausalLM", adapt=_adapt, max_position_embeddings=16384, hidden_act="relu2", rms_norm_eps=1e-5,
    partial_rotary_factor=0.5,
)  # fmt: skip
def persimmon(config: PersimmonConfig, scope: Scope) -> Decoder:
    """LayerNorm, QK LayerNorm, partial RoPE, an ungated MLP, and biases everywhere."""
    hidden, size, rotary = config.hidden_size, config.head_size, config.partial_rotary()

    def attention(scope: Scope, index: int) -> Attention:
        norms = []
        if config.qk_layernorm:
            gains = [scope.vector({f"{name}_layernorm.weight": size}) for name in "qk"]
            biases = [scope.vector({f"{name}_layernorm.bias": size}) for name in "qk"]
            norms = [HeadLayerNorms(gains, config.rms_norm_eps, biases)]
        qkv = Linear(scope, {"query_key_value": 3 * hidden}, hidden, bias=True)
        output = Linear(scope, {"dense": hidden}, hidden, bias=True)
        return HeadByHeadAttention(
            qkv, output, FullAttentionSpec(config.num_attention_heads, size), rotary, adjustments=norms
        )

    def mlp(scope: Scope, index: int) -> MLP:
        return ungated_mlp(config, scope, "dense_h_to_4h", "dense_4h_to_h", bias=True)

    return pre_norm_decoder(config, scope, attention, mlp, BiasedLayerNorm)
