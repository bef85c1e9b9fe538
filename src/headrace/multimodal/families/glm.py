"""GLM-4V MoE's vision encoder."""

from headrace.multimodal.families.qwen import Qwen2VL
from headrace.multimodal.processor import TransformersProcessor
from headrace.multimodal.registry import register_encoder


@register_encoder("Glm4vMoeForConditionalGeneration")
class Glm4V(Qwen2VL):
    """Another ViT, with Qwen2-VL's M-RoPE positions."""

    processor_class = TransformersProcessor
