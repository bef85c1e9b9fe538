"""GLM-4V MoE's vision encoder."""

from headrace.models.families.qwen_mm import Qwen2VL
from headrace.models.multimodal.processor import TransformersProcessor


class Glm4V(Qwen2VL):
    """Another ViT, with Qwen2-VL's M-RoPE positions."""

    processor_class = TransformersProcessor
