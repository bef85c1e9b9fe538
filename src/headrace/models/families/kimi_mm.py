"""Kimi-VL's image processor and vision encoder."""

import math
from typing import Any

import torch
from msgspec import Struct
from PIL import Image
from torch import Tensor

from headrace.contract.multimodal import MultiModalData, Placeholders
from headrace.errors import StartupError
from headrace.models import Checkpoint
from headrace.models.config import Size
from headrace.models.loader.weight_mapping import rename
from headrace.models.multimodal.custom_code import Colour, cut, normalized, read_settings
from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Origin, ProcessedItem, Processor

PLACEHOLDER = "<|media_pad|>"
MOST_PATCHES = 511  # along either side, where the publisher's RoPE table ends
K25_NAMES = {
    "multi_modal_projector.pre_norm": "mm_projector.pre_norm",
    "multi_modal_projector.linear_1": "mm_projector.proj.0",
    "multi_modal_projector.linear_2": "mm_projector.proj.2",
}


class Patching(Struct, frozen=True):
    patch_size: Size = 14
    merge_kernel_size: tuple[Size, Size] = (2, 2)
    in_token_limit: Size = 4096  # patches, before they are merged
    pad_input: bool = False
    image_mean: Colour = (0.48145466, 0.4578275, 0.40821073)
    image_std: Colour = (0.26862954, 0.26130258, 0.27577711)

    def __post_init__(self) -> None:
        if not self.pad_input:
            raise ValueError("pad_input must be true, or an image's patches cannot all be merged")


class KimiProcessor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._patching = read_settings(Patching, origin, "preprocessor_config.json")
        inline = f"<|media_start|>image<|media_content|>{PLACEHOLDER}<|media_end|>"
        self.placeholders = {"image": Placeholders(PLACEHOLDER, PLACEHOLDER, inline)}

    def process(self, content: Image.Image, mm_data: MultiModalData) -> ProcessedItem:
        settings, patch = self._patching, self._patching.patch_size
        if (whole_patches := (content.width // patch) * (content.height // patch)) > settings.in_token_limit:
            scale = math.sqrt(settings.in_token_limit / whole_patches)
            content = content.resize((int(content.width * scale), int(content.height * scale)))
        merged_rows, merged_columns = settings.merge_kernel_size
        rows = math.ceil(content.height / (merged_rows * patch)) * merged_rows
        columns = math.ceil(content.width / (merged_columns * patch)) * merged_columns
        if max(rows, columns) > MOST_PATCHES:
            raise ValueError(f"it would be {columns} x {rows} patches, and a side may have {MOST_PATCHES}")
        padded = content.crop((0, 0, columns * patch, rows * patch))  # with black
        patches = cut(normalized(padded, settings.image_mean, settings.image_std), patch, patch).flatten(0, 1)
        inputs = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, rows, columns]])}
        return ProcessedItem(PLACEHOLDER * (len(patches) // (merged_rows * merged_columns)), inputs)


class KimiVL(MultiModalEncoder):
    """MoonViT, at the image's own resolution. On one frame, transformers' Kimi-K2.5 computes the same."""

    processor_class = KimiProcessor

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        vision = {name: value for name, value in config["vision_config"].items() if name != "model_type"}
        side = vision.get("init_pos_emb_height", 64)
        if vision.get("init_pos_emb_width", 64) != side:
            raise StartupError("init_pos_emb_height and init_pos_emb_width in config.json must be equal")
        relative = {
            "architectures": ["Kimi_K25ForConditionalGeneration"],
            "model_type": "kimi_k25",
            "tie_word_embeddings": False,
            "text_config": {"hidden_size": config["text_config"]["hidden_size"]},
            "vision_config": vision | {"pos_emb_height": side, "pos_emb_width": side},
            "projection_hidden_size": vision.get("hidden_size", 1152),
        }
        return super().build(relative, tensors)

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        rename(checkpoint, K25_NAMES)
        return super().read(checkpoint)
