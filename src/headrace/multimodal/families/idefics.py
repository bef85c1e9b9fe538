"""The image processor and vision encoder of Idefics3 and SmolVLM."""

from typing import Any

import transformers

from headrace.multimodal.encoder import MultiModalEncoder
from headrace.multimodal.processor import Origin, TransformersProcessor
from headrace.multimodal.registry import register_encoder


class Idefics3Processor(TransformersProcessor):
    def backend_class(self, origin: Origin) -> Any:
        """SmolVLM's differs only for video, and needs one more package for that."""
        return transformers.Idefics3Processor


@register_encoder("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
class Idefics3(MultiModalEncoder):
    """SigLIP over an image's tiles and over its thumbnail, with neighbouring patches folded into one token."""

    processor_class = Idefics3Processor
