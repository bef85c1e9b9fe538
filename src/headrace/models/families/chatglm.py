"""ChatGLM2, ChatGLM3 and GLM-4 in the original checkpoint format."""

from typing import ClassVar

from msgspec import structs

from headrace.layers import MLP, Attention, BiasedLayerNorm, Linear, RMSNorm, Rotary, Scope
from headrace.layers.rotary import Positive
from headrace.models.builders import fused_attention, pre_norm_decoder
from headrace.models.config import DecoderConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import drop, rename
from headrace.models.registry import family
from headrace.ops import Activation

NAMES = {
    r"^transformer\.": "",
    r"^embedding\.word_embeddings\.": "model.embed_tokens.",
    r"^encoder\.final_layernorm\.": "model.norm.",
    r"^encoder\.": "model.",
    r"^output_layer\.": "lm_head.",
    r"\.self_attention\.": ".self_attn.",
}
OLDER_VOCABULARY = 65024  # of both ChatGLM2 and ChatGLM3


class ChatGlmConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {
        "padded_vocab_size": "vocab_size",
        "ffn_hidden_size": "intermediate_size",
        "num_layers": "num_hidden_layers",
        "multi_query_group_num": "num_key_value_heads",
        "kv_channels": "head_dim",
        "layernorm_epsilon": "rms_norm_eps",
        "seq_length": "max_position_embeddings",
        "_name_or_path": "origin",
    }

    origin: str = ""
    rope_ratio: Positive = 1.0
    rmsnorm: bool = True
    add_qkv_bias: bool = False
    add_bias_linear: bool = False
    multi_query_attention: bool = False
    post_layer_norm: bool = True
    apply_residual_connection_post_layernorm: bool = False
    fp32_residual_connection: bool = False
    pre_seq_len: Size | None = None
    quantization_bit: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("multi_query_attention", "post_layer_norm"):
            if not getattr(self, name):
                raise ValueError(f"{name} must be true")
        for name in (
            "apply_residual_connection_post_layernorm", "fp32_residual_connection", "pre_seq_len", "quantization_bit"
        ):  # fmt: skip
            if getattr(self, name):
                raise ValueError(f"{name} is set")
        if self.rope_ratio != 1 and (self.rope_scaling or self.rope_parameters):
            raise ValueError("rope_ratio cannot be combined with rope_scaling or rope_parameters")
        named = any(name in self.origin.lower() for name in ("chatglm2", "chatglm3"))
        if self.rope_ratio != 1 and self.vocab_size == OLDER_VOCABULARY and not named:
            raise ValueError(
                "rope_ratio means one thing to ChatGLM2 and another to ChatGLM3. Set _name_or_path to chatglm2 or "
                "chatglm3 with --json-model-override-args"
            )

    def half_rotary(self) -> Rotary:
        """ChatGLM2 divides the positions by `rope_ratio`. Its successors multiply the base by it."""
        size = self.head_size // 2
        rope = self.rotary(size=size).rope
        if self.rope_ratio != 1 and "chatglm2" in self.origin.lower():
            trained = int(self.positions / self.rope_ratio)
            rope = structs.replace(
                rope, rope_type="linear", factor=self.rope_ratio, original_max_position_embeddings=trained
            )
        else:
            rope = structs.replace(rope, rope_theta=rope.rope_theta * self.rope_ratio)
        return Rotary(rope, size, interleaved=True)


def _adapt(checkpoint: Checkpoint, config: ChatGlmConfig) -> None:
    rename(checkpoint, NAMES)
    drop(checkpoint, r"rotary_pos_emb\.inv_freq")


@family("ChatGLMModel", "ChatGLMForConditionalGeneration", adapt=_adapt, rms_norm_eps=1e-5)
def chatglm(config: ChatGlmConfig, scope: Scope) -> Decoder:
    """Llama with fused projections, and interleaved RoPE on half of each head."""
    hidden, inner, bias = config.hidden_size, config.intermediate_size, config.add_bias_linear
    qkv_bias, rotary = bias or config.add_qkv_bias, config.half_rotary()

    def attention(scope: Scope, index: int) -> Attention:
        return fused_attention(
            config, scope, "query_key_value", "dense", qkv_bias=qkv_bias, output_bias=bias, rotary=rotary
        )

    def mlp(scope: Scope, index: int) -> MLP:
        up = Linear(scope, {"dense_h_to_4h": 2 * inner}, hidden, bias)
        return MLP(up, Linear(scope, {"dense_4h_to_h": hidden}, inner, bias), Activation.SILU, gated=True)

    return pre_norm_decoder(config, scope, attention, mlp, RMSNorm if config.rmsnorm else BiasedLayerNorm)
