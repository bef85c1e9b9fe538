"""DeepSeek-VL2's image processor and vision encoder."""

import math
from typing import Any, Literal

import torch
import transformers
from msgspec import Struct
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional

from headrace.contract.multimodal import Modality, MultiModalData, Placeholders
from headrace.models import Checkpoint
from headrace.models.config import Size
from headrace.models.loader.weight_mapping import drop, rename
from headrace.models.multimodal.custom_code import GREY, Colour, cut, filled, from_timm, normalized, read_settings, take
from headrace.models.multimodal.encoder import MultiModalEncoder, load_module
from headrace.models.multimodal.processor import Inputs, Origin, ProcessedItem, Processor

MOST_TILED = 2  # in a prompt with more images, each has only one tile
FROM_TIMM = {
    r"^vision\.patch_embed\.proj": "vision.embeddings.patch_embedding",
    r"^vision\.pos_embed": "vision.embeddings.position_embedding.weight",
    r"^vision\.norm\.": "vision.post_layernorm.",
    r"^vision\.blocks\.(\d+)\.norm": r"vision.encoder.layers.\1.layer_norm",
    r"^vision\.blocks\.(\d+)\.attn\.proj": r"vision.encoder.layers.\1.self_attn.out_proj",
    r"^vision\.blocks\.(\d+)\.attn": r"vision.encoder.layers.\1.self_attn",
    r"^vision\.blocks": "vision.encoder.layers",
    r"^projector\.layers": "projector",
}


class Vision(Struct, frozen=True):
    image_size: Size = 384
    patch_size: Size = 16
    width: Size = 1024
    layers: Size = 24
    heads: Size = 16
    mlp_ratio: float = 4
    global_pool: Literal["map", ""] = "map"
    ignore_head: bool = True
    class_token: bool = False

    def __post_init__(self) -> None:
        if self.class_token or not self.ignore_head:
            raise ValueError("class_token must be false, and ignore_head true")


class Projector(Struct, frozen=True):
    projector_type: Literal["downsample_mlp_gelu"] = "downsample_mlp_gelu"
    input_dim: Size = 1152
    n_embed: Size = 2048
    depth: Literal[2] = 2
    mlp_ratio: Size = 1
    downsample_ratio: Size = 2


class DeepseekVL2Config(Struct, frozen=True):
    vision_config: Vision
    projector_config: Projector
    tile_tag: Literal["2D"]
    global_view_pos: str = "head"

    @property
    def tile_side(self) -> int:
        """In tokens."""
        patches = self.vision_config.image_size // self.vision_config.patch_size
        return math.ceil(patches / self.projector_config.downsample_ratio)


class DeepseekTiling(Struct, frozen=True):
    candidate_resolutions: list[tuple[Size, Size]]  # (width, height)
    image_mean: Colour = GREY
    image_std: Colour = GREY
    normalize: bool = True
    image_token: str = "<image>"

    def canvas(self, width: int, height: int) -> tuple[int, int]:
        """The smallest of those that keep most of the image's pixels."""

        def cost(canvas: tuple[int, int]) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            return -min(int(width * scale) * int(height * scale), width * height), math.prod(canvas)

        return min(self.candidate_resolutions, key=cost)


class DeepseekVL2Processor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.architecture = read_settings(DeepseekVL2Config, origin)
        self._tiling = read_settings(DeepseekTiling, origin, "processor_config.json")
        token = self._tiling.image_token
        self.placeholders = {"image": Placeholders(token, token, f"{token}\n", few=MOST_TILED)}

    def process(self, content: Image.Image, mm_data: MultiModalData) -> ProcessedItem:
        tile, side = self.architecture.vision_config.image_size, self.architecture.tile_side
        canvas = self._tiling.canvas(*content.size) if mm_data.among_few else (tile, tile)
        inputs = {"whole": self._tiles(content, (tile, tile), tile), "tiles": self._tiles(content, canvas, tile)}
        tokens = sum(len(view) * side * (view.shape[1] * side + 1) for view in inputs.values()) + 1
        return ProcessedItem(self._tiling.image_token * tokens, inputs)

    def _tiles(self, image: Image.Image, canvas: tuple[int, int], tile: int) -> Tensor:
        mean, deviation = self._tiling.image_mean, self._tiling.image_std
        centred = ImageOps.pad(image, canvas, color=tuple(int(255 * channel) for channel in mean))
        if not self._tiling.normalize:
            mean, deviation = (0, 0, 0), (1, 1, 1)
        return cut(normalized(centred, mean, deviation), tile, tile)


class Adaptor(nn.Module):
    """Merges neighbouring patches, and lays all the tiles out as one picture, with a mark at the end of each row."""

    def __init__(self, settings: Projector) -> None:
        super().__init__()
        self.merged, size, inner = settings.downsample_ratio, settings.n_embed, settings.n_embed * settings.mlp_ratio
        up, down = nn.Linear(settings.input_dim * self.merged**2, inner), nn.Linear(inner, size)
        self.projector = nn.Sequential(up, nn.GELU(), down)
        self.image_newline = nn.Parameter(torch.randn(size))
        self.view_seperator = nn.Parameter(torch.randn(size))  # as the checkpoints spell it

    def forward(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        """From [rows * columns, a tile's patches, features] to [tokens, size]."""
        side = math.isqrt(patches.shape[1])
        squares = functional.pad(patches.mT.unflatten(2, (side, side)), 2 * (0, -side % self.merged))
        tokens = self.projector(functional.pixel_unshuffle(squares, self.merged).movedim(1, -1))
        picture = tokens.unflatten(0, (rows, columns)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        return torch.cat([picture, self.image_newline.expand(len(picture), 1, -1)], 1).flatten(0, 1)


class DeepseekVL2(MultiModalEncoder):
    """SigLIP over the whole image, and over its tiles."""

    processor_class = DeepseekVL2Processor
    processor: DeepseekVL2Processor

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        drop(checkpoint, r"vision\.attn_pool\.")  # SigLIP's head, which is stored and never run
        rename(checkpoint, FROM_TIMM)
        return from_timm(super().read(checkpoint))

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        vision = self.processor.architecture.vision_config
        settings = transformers.SiglipVisionConfig(
            hidden_size=vision.width, intermediate_size=int(vision.width * vision.mlp_ratio),
            num_hidden_layers=vision.layers, num_attention_heads=vision.heads,
            image_size=vision.image_size, patch_size=vision.patch_size, vision_use_head=False,
        )  # fmt: skip
        siglip = load_module(transformers.SiglipVisionModel, settings, take(tensors, "vision."), self.dtype)
        adaptor = filled(Adaptor(self.processor.architecture.projector_config), tensors, self.dtype)
        return nn.ModuleDict({"siglip": siglip, "adaptor": adaptor})

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        siglip, adaptor = self.module.siglip, self.module.adaptor
        whole, tiles = (
            adaptor(siglip(view.flatten(0, 1)).last_hidden_state, *view.shape[:2]) for view in inputs.values()
        )
        parts = [whole, adaptor.view_seperator[None], tiles]
        return torch.cat(parts if self.processor.architecture.global_view_pos == "head" else parts[::-1])
