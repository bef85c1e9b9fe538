"""CLIP's image processor and vision encoder."""

from typing import Any

import transformers
from torch import Tensor

from headrace.contract.multimodal import Modality, MultiModalData, MultiModalSpec, Placeholders
from headrace.models.multimodal.encoder import MultiModalEncoder, load_module
from headrace.models.multimodal.processor import Inputs, Origin, ProcessedItem, Processor

PLACEHOLDER = "<|startoftext|>"  # the vocabulary has no token for an image, and any will do
MAX_ASPECT_RATIO = 200  # the short side is scaled up before the square is cropped, so a thin strip would become huge


class ClipProcessor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._backend = transformers.CLIPImageProcessorPil.from_pretrained(origin.folder)
        self.placeholders = {"image": Placeholders(PLACEHOLDER, PLACEHOLDER)}

    def process(self, content: Any, mm_data: MultiModalData) -> ProcessedItem:
        if max(content.size) > MAX_ASPECT_RATIO * min(content.size):
            raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")
        return ProcessedItem(PLACEHOLDER, dict(self._backend([content], return_tensors="pt")))


class Clip(MultiModalEncoder):
    """A ViT's class token, projected. That is the image's embedding, in which the text encoder has no part."""

    processor_class = ClipProcessor

    @property
    def spec(self) -> MultiModalSpec:
        return MultiModalSpec(vector_width=self.module.config.projection_dim)

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        whole = transformers.CLIPConfig.from_dict(config)
        settings: Any = whole.vision_config
        settings.projection_dim = whole.projection_dim  # its own is often a default that is not the model's
        if tensors is not None:
            tensors.pop("logit_scale", None)
        return load_module(transformers.CLIPVisionModelWithProjection, settings, tensors, self.dtype)

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        vectors: Tensor = self.module(**inputs).image_embeds
        return vectors
