"""The image processor and vision encoders of Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

from typing import ClassVar

import torch
import transformers
from PIL import Image
from torch import Tensor

from headrace.contract.multimodal import Modality, MultiModalData, MultiModalSpec, Placeholders
from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Inputs, Origin, ProcessedItem, Processor

PATCH = "<|image_pad|>"


class QwenProcessor(Processor):
    """Early Qwen2.5-VL checkpoints name a class for their images that transformers has since dropped."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._images = transformers.Qwen2VLImageProcessor.from_pretrained(origin.folder)
        self.placeholders = {"image": Placeholders(PATCH, PATCH)}

    def process(self, content: Image.Image, mm_data: MultiModalData) -> ProcessedItem:
        made = self._images([content], return_tensors="pt")
        return ProcessedItem(PATCH * (len(made["pixel_values"]) // self._images.merge_size**2), dict(made))


class Qwen2VL(MultiModalEncoder):
    """A ViT at the image's own resolution. The decoder's M-RoPE takes each token's row and column."""

    processor_class: ClassVar[type[Processor]] = QwenProcessor

    def grid(self, inputs: Inputs) -> Tensor:
        [[frames, rows, columns]] = inputs["image_grid_thw"].tolist()
        merged = self.module.config.vision_config.spatial_merge_size
        return torch.cartesian_prod(*map(torch.arange, (frames, rows // merged, columns // merged)))


class Qwen3VL(Qwen2VL):
    """DeepStack: the outputs of some of the ViT's inner layers are added to the decoder's first ones."""

    @property
    def spec(self) -> MultiModalSpec:
        return MultiModalSpec(depth=1 + len(self.module.config.vision_config.deepstack_visual_indexes))

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        output = self.module.get_image_features(**inputs, return_dict=True)
        return torch.stack([*output.pooler_output, *(inner for [inner] in output.deepstack_features)], dim=1)
