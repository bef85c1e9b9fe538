"""Phi-4-multimodal's processor, and its vision and audio encoders."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from msgspec import convert
from torch import Tensor

from headrace.config.hf_config import read_config, read_json
from headrace.contract.multimodal import Modality, MultiModalData, MultiModalItem, Placeholders, Samples
from headrace.errors import StartupError
from headrace.models import Checkpoint
from headrace.models.families.phi4_crops_mm import Cropping
from headrace.models.loader.weight_mapping import rename
from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Inputs, Origin, ProcessedItem, Processor

PLACEHOLDERS: dict[Modality, str] = {"image": "<|endoftext10|>", "audio": "<|endoftext11|>"}
ENCODER_FIELDS = ("hidden_size", "num_attention_heads", "vision_config", "audio_config")
OWN_LAYOUT = {"model_type": "phi4_multimodal", "architectures": ["Phi4MultimodalForCausalLM"]}

# From the publisher's layout to transformers'.
NAMES = {
    r"(feed_forward_\w+)\.net\.0\.linear\.": r"\1.gate_up_proj.",
    r"(feed_forward_\w+)\.net\.2\.": r"\1.down_proj.",
    r"self_attn\.linear_([qkvo])(ut)?\.": r"self_attn.\1_proj.",
    r"img_projection\.0\.": "img_projection_up.",
    r"img_projection\.2\.": "img_projection_down.",
    r"glb_GN$": "global_img_feature_extensor",
    r"sub_GN$": "sub_img_feature_extensor",
    r"audio_projection\.vision\.": "audio_projection.vision_speech.",
    r"audio_projection\.(\w+)\.0\.": r"up_proj_for_\1.",
    r"audio_projection\.(\w+)\.2\.": r"down_proj_for_\1.",
}
AUDIO_FIELDS = {
    "attention_dim": "hidden_size", "attention_heads": "num_attention_heads", "linear_units": "intermediate_size",
    "depthwise_seperable_out_channel": "depthwise_separable_out_channel", "conv_channels": "nemo_conv_channels",
    "t5_bias_max_distance": "bias_max_distance", "t5_bias_symmetric": "bias_symmetric",
}  # fmt: skip
FIXED = {  # transformers has no such settings, and behaves as with these values
    "hd_transform_order": "sub_glb", "image_token_compression_cls": "avg_pool_2d", "use_hd_transform": True,
    "with_learnable_separator": True, "projection_cls": "mlp", "use_qformer": False, "use_conv_downsample": False,
    "input_layer": "nemo_conv", "causal": True, "batch_norm": False, "bias_in_glu": True, "ext_pw_kernel_size": 1,
    "type": "t5", "layer_idx": -2,
}  # fmt: skip

logger = logging.getLogger(__name__)


class Phi4Processor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        shared, nested = (read_json(origin.folder / f"{name}_config.json") for name in ("preprocessor", "processor"))
        self._cropping = convert(nested.get("image_processor", shared), Cropping)
        self._spectrogram = transformers.Phi4MultimodalFeatureExtractor(**nested.get("audio_processor", shared))
        self.sampling_rate = self._spectrogram.sampling_rate
        named = read_json(origin.folder / "tokenizer_config.json")
        if isinstance(extra := named.get("extra_special_tokens"), dict):
            named |= extra
        tokens = {modality: named.get(f"{modality}_token", usual) for modality, usual in PLACEHOLDERS.items()}
        self.placeholders = {
            modality: Placeholders(token, token, pattern=rf"<\|{modality}_\d+\|>|{re.escape(token)}")
            for modality, token in tokens.items()
        }

    def process(self, content: Any, mm_data: MultiModalData) -> ProcessedItem:
        inputs = (
            self._cropping(content)
            if mm_data.modality == "image"
            else self._audio_inputs(content, mm_data.beside_images)
        )
        return ProcessedItem(self.placeholders[mm_data.modality].placeholder * inputs["tokens"], inputs)

    def prefix_salt(self, media: Sequence[MultiModalItem]) -> str:
        """The modalities choose the decoder's LoRA."""
        return str(sorted({item.modality for item in media}))

    def _audio_inputs(self, samples: Samples, beside_images: bool) -> Inputs:
        if len(samples) < (least := self._spectrogram.win_length):
            raise ValueError(f"it is shorter than {1000 * least // self.sampling_rate} ms")
        made = self._spectrogram(samples, self.sampling_rate, return_tensors="pt")
        mode = "vision" if beside_images else "speech"
        return {**made, "audio_projection_mode": mode, "tokens": int(made["audio_embed_sizes"])}


class Phi4Multimodal(MultiModalEncoder):
    """SigLIP over an image's crops and its overview, and a conformer over an audio spectrogram."""

    processor_class = Phi4Processor

    def __init__(self, origin: Origin, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(origin, processor, device, dtype)
        config = read_config(origin.folder, origin.flags.json_model_override_args)
        for name in ("vision", "speech"):
            if not config.get(f"{name}_lora") and f"{name}-lora" not in config.get("adapters", ()):
                logger.warning("The checkpoint has no folder %s-lora, so the model runs without that adapter.", name)

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        kept = {name: config[name] for name in ENCODER_FIELDS if name in config}
        module = super().build(kept | OWN_LAYOUT, tensors).embed_tokens_extend
        # They call themselves causal, which torch's attention would honour for an image that needs no mask.
        for layer in module.image_embed.img_processor.encoder.layers:
            layer.self_attn.is_causal = False
        return module

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        """The module writes features over the embeddings of a prompt, so it gets one of nothing but placeholders."""
        embed, shape = getattr(self.module, f"{modality}_embed"), (1, inputs["tokens"])
        token_ids = torch.full(shape, getattr(self.module, f"{modality}_token_id"), device=self.device)
        blank = torch.zeros(*shape, embed.config.hidden_size, dtype=self.dtype, device=self.device)
        vectors: Tensor = embed(token_ids, blank, **{name: each for name, each in inputs.items() if name != "tokens"})
        return vectors[0]


class Phi4MM(Phi4Multimodal):
    """The publisher's layout. Its vision encoder's sizes are in its code, and are transformers' defaults."""

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        rename(checkpoint, NAMES)
        return super().read(checkpoint)

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        embedding, encoder = config["embd_layer"], config["audio_processor"]["config"]
        image = embedding["image_embd_layer"] | (config.get("img_processor") or {})
        audio = encoder | encoder["nemo_conv_settings"] | encoder["relative_attention_bias_args"]
        audio |= embedding["audio_embd_layer"]
        for name, value in (*image.items(), *audio.items()):
            if FIXED.get(name, value) != value:
                raise StartupError(f"config.json sets {name} to {value}, and only {FIXED[name]} is supported")
        encoders = {
            "vision_config": config.get("vision_config", {}) | {"crop_size": image["crop_size"]},
            "audio_config": {AUDIO_FIELDS.get(name, name): value for name, value in audio.items()},
        }
        return super().build(config | encoders, tensors)
