from typing import Any

import transformers

from headrace.media.processor import Origin, TransformersProcessor
from headrace.media.registry import tower
from headrace.media.tower import Tower


class Idefics3Processor(TransformersProcessor):
    def backend_class(self, origin: Origin) -> Any:
        """SmolVLM's differs only for video, and needs one more package for that."""
        return transformers.Idefics3Processor


@tower("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
class Idefics3(Tower):
    """SigLIP over an image's tiles and over its thumbnail, with neighbouring patches folded into one token."""

    processor_class = Idefics3Processor
