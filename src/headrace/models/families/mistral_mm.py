"""Mistral 3's image processor and vision encoder (Pixtral)."""

import torch
import transformers
from PIL import Image
from torch import Tensor

from headrace.contract.multimodal import Modality, MultiModalData, Placeholders
from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Inputs, Origin, ProcessedItem, Processor

PATCH, ROW_END, IMAGE_END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"


class Mistral3Processor(Processor):
    """transformers' processor for it needs torchvision, though the part for pixels does not."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        settings = transformers.Mistral3Config.from_dict(origin.config())
        self._token_side = settings.vision_config.patch_size * settings.spatial_merge_size  # in pixels
        self._images = transformers.PixtralImageProcessorPil.from_pretrained(origin.folder)
        self.placeholders = {"image": Placeholders(PATCH, PATCH)}

    def process(self, content: Image.Image, mm_data: MultiModalData) -> ProcessedItem:
        if max(content.size) > (most := self._images.size.longest_edge) * min(content.size):
            raise ValueError(f"one side is over {most} times the other")
        made = self._images([content], patch_size=self._token_side, return_tensors="pt")
        rows, columns = (length // self._token_side for length in made["pixel_values"].shape[-2:])
        return ProcessedItem(ROW_END.join([PATCH * columns] * rows) + IMAGE_END, dict(made))


class Mistral3(MultiModalEncoder):
    """Pixtral's ViT at the image's own resolution, with neighbouring patches merged into one token."""

    processor_class = Mistral3Processor

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        """transformers' own method fails on an image of one token."""
        states = self.module.vision_tower(**inputs, output_hidden_states=True).hidden_states
        chosen = self.module.config.vision_feature_layer
        [features] = torch.cat([states[index] for index in (chosen if isinstance(chosen, list) else [chosen])], dim=-1)
        vectors: Tensor = self.module.multi_modal_projector(features, inputs["image_sizes"])
        return vectors
