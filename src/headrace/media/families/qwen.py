import torch
from torch import Tensor

from headrace.contract.media import MediaSpec, Modality
from headrace.media.processor import Inputs
from headrace.media.registry import tower
from headrace.media.tower import Tower


@tower("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration")
class Qwen2VL(Tower):
    """A ViT at the image's own resolution. The decoder turns each token by its row and its column."""

    def grid(self, inputs: Inputs) -> Tensor:
        [[frames, rows, columns]] = inputs["image_grid_thw"].tolist()
        merged = self.module.config.vision_config.spatial_merge_size
        return torch.cartesian_prod(*map(torch.arange, (frames, rows // merged, columns // merged)))


@tower("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
class Qwen3VL(Qwen2VL):
    """Some of the ViT's inner layers are added to the decoder's first ones."""

    @property
    def spec(self) -> MediaSpec:
        return MediaSpec(depth=1 + len(self.module.config.vision_config.deepstack_visual_indexes))

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        output = self.module.get_image_features(**inputs, return_dict=True)
        return torch.stack([*output.pooler_output, *(inner for [inner] in output.deepstack_features)], dim=1)
