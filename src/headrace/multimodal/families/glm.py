from headrace.multimodal.families.qwen import Qwen2VL
from headrace.multimodal.processor import TransformersProcessor
from headrace.multimodal.registry import register_encoder


@register_encoder("Glm4vMoeForConditionalGeneration")
class Glm4V(Qwen2VL):
    """Another ViT, whose tokens are placed as Qwen2-VL's are."""

    processor_class = TransformersProcessor
