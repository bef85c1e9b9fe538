"""The model config: the fields of config.json that decoders have in common, under transformers' names."""

from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs

from headrace.config.model_info import auto_model_info
from headrace.errors import StartupError
from headrace.layers import Rope, Rotary
from headrace.ops import Activation

Size = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
LayerType = Literal[
    "full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "deepseek_sparse_attention"
]
ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], Activation.SILU),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], Activation.GELU_TANH),
    "gelu": Activation.GELU,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
}


class DecoderConfig(Struct, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {}
    """Maps a family's own config keys to these fields. A dotted key is a path into nested objects."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    num_nextn_predict_layers: Count | None = None  # MTP layers, stored after the others

    is_causal: bool | None = None
    auto_map: dict[str, Any] | None = None
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[LayerType] | None = None

    max_position_embeddings: Size
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: float | None = None
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None  # the old layout, beside `rope_theta`
    rope_parameters: dict[str, Any] | None = None  # the new one, which includes it

    # SGLang and vLLM read these, though transformers does not.
    rope_is_neox_style: bool = True
    llama_4_scaling: None = None

    def __post_init__(self) -> None:
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act is {self.hidden_act}, and not one of {', '.join(ACTIVATIONS)}")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(f"{self.num_attention_heads} query heads cannot share {self.kv_heads} KV heads evenly")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")

    @property
    def bidirectional(self) -> bool:
        """Whether attention is non-causal. Some models say so only through their `auto_map`."""
        if self.is_causal is None:
            return auto_model_info(self.auto_map).bidirectional
        return not self.is_causal

    @property
    def positions(self) -> int:
        """The number of positions that an input may use, before RoPE scaling."""
        return self.max_position_embeddings

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, index: int) -> int | None:
        """A layer's sliding window, if `layer_types` gives it one."""
        slides = self.layer_types and self.layer_types[index] == "sliding_attention"
        return (self.sliding_window or None) if slides else None

    def rotary(self, layer_type: LayerType = "full_attention", size: int | None = None) -> Rotary:
        """A layer type's RoPE. Families that rotate only part of each head pass `size`."""
        rotary_dim = self.head_size if size is None else size
        if rotary_dim % 2:
            raise StartupError(f"RoPE needs an even rotary dimension, not {rotary_dim}.")
        saved = self._for_layer(self.rope_parameters, layer_type)
        # A `rope_scaling` override on a config of the new layout replaces the scaling, but must keep rope_theta.
        fields = {"rope_theta": saved.get("rope_theta", self.rope_theta)}
        fields |= self._for_layer(self.rope_scaling, layer_type) or saved
        kind = fields.setdefault("rope_type", fields.pop("type", "default"))
        if "long_factor" in fields:  # Phi-3's configs have called it "su" and "yarn"
            kind = fields["rope_type"] = "longrope"
        if kind == "mrope":
            kind = fields["rope_type"] = "default"
        fields.pop("finetuned", None)  # a note that YaRN's authors left in their configs

        trained = self.max_position_embeddings
        if kind in ("llama3", "yarn", "longrope"):
            trained = self.original_max_position_embeddings or fields.get("original_max_position_embeddings", trained)
        fields["original_max_position_embeddings"] = trained
        if kind in ("yarn", "longrope"):
            fields.setdefault("factor", self.max_position_embeddings / trained)
        if fields.pop("partial_rotary_factor", self.partial_rotary_factor or 1) != 1 and size is None:
            raise StartupError("config.json sets partial_rotary_factor, which this architecture does not have.")
        try:
            rope = msgspec.convert(fields, Rope)
        except msgspec.ValidationError as error:
            raise StartupError(f"The RoPE settings in config.json are not supported: {error}") from None
        if kind != "default" and "factor" not in fields:
            raise StartupError(f"The {kind} RoPE scaling in config.json has no factor.")
        if kind == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {rotary_dim // 2}:
            raise StartupError(f"short_factor and long_factor in config.json need {rotary_dim // 2} entries each.")
        if rope.mrope_section and (len(rope.mrope_section) != 3 or 2 * sum(rope.mrope_section) != rotary_dim):
            raise StartupError(f"mrope_section in config.json needs three entries that add up to {rotary_dim // 2}.")
        rotary = Rotary(rope, rotary_dim, interleaved=not self.rope_is_neox_style)
        if rope.mrope_section and rotary.depends_on_length:
            raise StartupError(f"{kind} RoPE scaling is not supported with mrope_section. Try yarn.")
        return rotary

    def with_mrope(self, sections: tuple[int, int, int], interleaved: bool = False) -> Self:
        """Turns on M-RoPE, for a family that always has it even if the config or a `rope_scaling` override omits it."""
        saved, scaling = (self._for_layer(each, "full_attention") for each in (self.rope_parameters, self.rope_scaling))
        axes = {"mrope_section": saved.get("mrope_section", sections), "mrope_interleaved": interleaved}
        return structs.replace(self, rope_scaling=axes | (scaling or saved))

    def partial_rotary(self) -> Rotary:
        """For the families where `partial_rotary_factor` says how much of each head is rotated."""
        nested = self._for_layer(self.rope_parameters, "full_attention")
        nested |= self._for_layer(self.rope_scaling, "full_attention")
        fraction = nested.get("partial_rotary_factor", self.partial_rotary_factor)
        fraction = 1 if fraction is None else fraction
        if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
            raise StartupError(f"partial_rotary_factor must be above 0 and at most 1, not {fraction!r}.")
        return self.rotary(size=int(self.head_size * fraction))

    @staticmethod
    def _for_layer(settings: dict[str, Any] | None, layer_type: LayerType) -> dict[str, Any]:
        settings = settings or {}
        settings = settings.get(layer_type) or settings
        return {name: value for name, value in settings.items() if value is not None}


class MoEConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts", "n_routed_experts": "num_experts"}

    hidden_act: Literal["silu", "swish"] = "silu"
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size
