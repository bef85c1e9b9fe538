from headrace.media.families.qwen import Qwen2VL
from headrace.media.processor import TransformersProcessor
from headrace.media.registry import tower


@tower("Glm4vMoeForConditionalGeneration")
class Glm4V(Qwen2VL):
    """Another ViT, whose tokens are placed as Qwen2-VL's are."""

    processor_class = TransformersProcessor
