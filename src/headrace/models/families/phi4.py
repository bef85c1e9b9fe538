"""The language model of Phi-4-multimodal, with its built-in vision and speech LoRAs."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

from headrace.config.lora import ADAPTER_WEIGHTS
from headrace.contract.multimodal import MODALITIES
from headrace.layers import MLP, Attention, Scope, Shardable
from headrace.layers.checkpoint_lora import CheckpointLoRA
from headrace.models.config import DecoderConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import DecoderLayer, Keep, Layer
from headrace.models.families.phi import phi3
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.registry import family
from headrace.ops import Batch

Empty = Annotated[dict[str, Any], Meta(max_length=0)]


class Adapter(Struct, frozen=True):
    r: Size
    lora_alpha: float
    use_rslora: Literal[False] = False
    alpha_pattern: Empty | None = None


class Phi4Config(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"adapters.vision-lora": "vision_lora", "adapters.speech-lora": "speech_lora"}

    vision_lora: Adapter | None = None
    speech_lora: Adapter | None = None
    adapters: dict[str, Any] = {}  # noqa: RUF012

    @property
    def by_name(self) -> dict[str, Adapter]:
        return {name: each for name, each in (("vision", self.vision_lora), ("speech", self.speech_lora)) if each}

    def lora_scales(self) -> list[list[float]]:
        """Each adapter's scale, by a token's modality mask. Audio with an image also takes the vision adapter."""
        image = 1 << MODALITIES.index("image")
        chosen = [None, *("vision" if mask & image else "speech" for mask in range(1, 1 << len(MODALITIES)))]
        return [[each.lora_alpha / each.r * (name == own) for name, each in self.by_name.items()] for own in chosen]


class LoRALayer:
    """A decoder layer whose projections apply the LoRA that the modalities of a token's prompt select."""

    moe = None

    def __init__(self, config: Phi4Config, scope: Scope, plain: Layer, lora_scales: Tensor) -> None:
        assert isinstance(plain, DecoderLayer) and isinstance(plain.attention, Attention) and isinstance(plain.mlp, MLP)
        ranks = {name: each.r for name, each in config.by_name.items()}
        self.attentions = [plain.attention]
        self._base = plain
        self._lora_scales = lora_scales
        self._activation = config.activation
        self._qkv = CheckpointLoRA(scope / "self_attn.qkv_proj", plain.attention.qkv, ranks)
        self._output = CheckpointLoRA(scope / "self_attn.o_proj", plain.attention.output, ranks)
        self._up = CheckpointLoRA(scope / "mlp.gate_up_proj", plain.mlp.up, ranks)
        self._down = CheckpointLoRA(scope / "mlp.down_proj", plain.mlp.down, ranks)
        self.blocks: list[Shardable] = [*plain.blocks, self._qkv, self._output, self._up, self._down]

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        if batch.media is None:
            return self._base(residual, batch, keep)
        plain, [attention] = self._base, self.attentions
        lora_scales = self._lora_scales.index_select(0, batch.media.modality_mask)
        self._output(
            attention.attend(self._qkv(plain.attention_norm(residual), lora_scales), batch), lora_scales, residual
        )
        residual, lora_scales = keep(residual), keep(lora_scales)
        inner = attention.ops.activate_gated(self._up(plain.mlp_norm(residual), lora_scales), self._activation)
        return self._down(inner, lora_scales, residual)


def gather_adapters(checkpoint: Checkpoint, config: Phi4Config) -> None:
    """The original checkpoint has the LoRAs among its tensors, and transformers' has them in subfolders."""
    for folder in config.adapters:
        checkpoint.include(f"{folder}/{ADAPTER_WEIGHTS}")
        rename(checkpoint, {r"(\.lora_[AB])\.weight$": rf"\1.{folder.removesuffix('-lora')}.weight"})
    rename(checkpoint, {r"^base_model\.model\.": "", r"\.base_layer\.": "."})


@family(
    "Phi4MultimodalForCausalLM", "Phi4MMForCausalLM", adapt=gather_adapters, max_position_embeddings=131072,
    original_max_position_embeddings=4096, rms_norm_eps=1e-5,
)  # fmt: skip
def phi4_multimodal(config: Phi4Config, scope: Scope) -> Decoder:
    """Phi-4-mini, with one LoRA for prompts with images and one for prompts with only audio."""
    decoder = phi3(config, scope)
    if not config.by_name:
        return decoder
    lora_scales = torch.tensor(config.lora_scales(), dtype=scope.ops.activation_dtype, device=scope.ops.device)
    layers = [
        LoRALayer(config, scope / "layers" / index, each, lora_scales) for index, each in enumerate(decoder.layers)
    ]
    return replace(decoder, layers=layers)
