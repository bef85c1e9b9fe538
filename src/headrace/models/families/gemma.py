"""Gemma 2 and Gemma 3."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from msgspec import structs

from headrace.layers import Attention, OffsetRMSNorm, Rotary, Scope
from headrace.layers.rotary import Positive
from headrace.models.builders import decoder_of, dense_mlp, grouped_attention, head_norms
from headrace.models.config import DecoderConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import SandwichLayer
from headrace.models.registry import family
from headrace.ops import ScoreMod

# A text_config may leave out every field that has its default, even the numbers of heads.
DEFAULTS: dict[str, Any] = {
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "sliding_window": 4096,
    "tie_word_embeddings": True,
}  # fmt: skip


class GemmaConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"hidden_activation": "hidden_act"}

    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Size = 2  # the last of every so many layers has full attention
    use_bidirectional_attention: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is not supported")

    def slides(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return (index + 1) % self.sliding_window_pattern != 0

    def window(self, index: int) -> int | None:
        return (self.sliding_window or None) if self.slides(index) else None


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    rope_local_base_freq: Positive = 10000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attn_logit_softcapping:
            raise ValueError("attn_logit_softcapping is set, which transformers does not apply to Gemma 3")

    def local_rotary(self) -> Rotary:
        """`rope_theta`, and settings that name no layer type, are for the global layers only."""
        scaling, saved = ((each or {}).get("sliding_attention") for each in (self.rope_scaling, self.rope_parameters))
        local = structs.replace(self, rope_theta=self.rope_local_base_freq, rope_scaling=scaling, rope_parameters=saved)
        return local.rotary()

    def global_rotary(self) -> Rotary:
        rotary = self.rotary()
        if rotary.rope.rope_type != "linear":
            return rotary
        # Here max_position_embeddings is the length after scaling, and must not be scaled again.
        trained = int(self.max_position_embeddings / rotary.rope.factor)
        return rotary._replace(rope=structs.replace(rotary.rope, original_max_position_embeddings=trained))


@family(
    "Gemma2ForCausalLM", **DEFAULTS, max_position_embeddings=8192, attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
)  # fmt: skip
def gemma2(config: GemmaConfig, scope: Scope) -> Decoder:
    """Sandwich norms, a sliding window in every other layer, and soft caps on attention scores and logits."""
    score_mod = ScoreMod(cap=float(config.attn_logit_softcapping or 0))
    return _gemma(config, scope, partial(_attention, config, score_mod=score_mod))


@family(
    "Gemma3ForCausalLM", **DEFAULTS, vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6,
    sliding_window_pattern=6,
)  # fmt: skip
def gemma3(config: Gemma3Config, scope: Scope) -> Decoder:
    """The text model: Gemma 2 with QK norm, and a separate RoPE for the sliding-window layers."""

    def attention(scope: Scope, index: int) -> Attention:
        rotary = config.local_rotary() if config.slides(index) else config.global_rotary()
        return _attention(config, scope, index, rotary=rotary, head_norms=head_norms(config, scope, OffsetRMSNorm))

    return _gemma(config, scope, attention)


def _attention(config: GemmaConfig, scope: Scope, index: int, **options: Any) -> Attention:
    window, bias, scale = config.window(index), config.attention_bias, config.query_pre_attn_scalar**-0.5
    return grouped_attention(config, scope, window, qkv_bias=bias, output_bias=bias, scale=scale, **options)


def _gemma(config: GemmaConfig, scope: Scope, attention: Callable[[Scope, int], Attention]) -> Decoder:
    norm = partial(OffsetRMSNorm, size=config.hidden_size, eps=config.rms_norm_eps)

    def layer(scope: Scope, index: int) -> SandwichLayer:
        return SandwichLayer(
            attention_norm=norm(scope / "input_layernorm"),
            attention=attention(scope / "self_attn", index),
            attention_output_norm=norm(scope / "post_attention_layernorm"),
            mlp_norm=norm(scope / "pre_feedforward_layernorm"),
            mlp=dense_mlp(config, scope / "mlp"),
            mlp_output_norm=norm(scope / "post_feedforward_layernorm"),
        )

    decoder = decoder_of(config, scope, layer, OffsetRMSNorm)
    return replace(decoder, embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)
