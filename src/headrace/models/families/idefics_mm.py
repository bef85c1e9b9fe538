"""The image processor and vision encoder of Idefics3 and SmolVLM."""

from typing import Any

import transformers

from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Origin, TransformersProcessor


class Idefics3Processor(TransformersProcessor):
    def backend_class(self, origin: Origin) -> Any:
        """SmolVLM's differs only for video, and needs one more package for that."""
        return transformers.Idefics3Processor


class Idefics3(MultiModalEncoder):
    """SigLIP over an image's tiles and over its thumbnail, with neighbouring patches folded into one token."""

    processor_class = Idefics3Processor
