"""Llama 4's image processor and vision encoder. Images are tiled here, as transformers needs torchvision for that."""

import math
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn import functional

from headrace.config.hf_config import read_json
from headrace.contract.multimodal import MultiModalData, Placeholders
from headrace.models.config import Size
from headrace.models.multimodal.custom_code import GREY, Colour, cut
from headrace.models.multimodal.encoder import MultiModalEncoder, load_module
from headrace.models.multimodal.processor import Origin, ProcessedItem, Processor

MARKER, PATCH = "<|image|>", "<|patch|>"
RESAMPLINGS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


class Extent(NamedTuple):
    height: int
    width: int


class TileSize(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    height: Size = 336
    width: Size = 336

    def __post_init__(self) -> None:
        if self.height != self.width:
            raise ValueError(f"tiles must be square, and not {self.width} x {self.height}")


class Llama4Tiling(msgspec.Struct, frozen=True):
    """The image processor's settings, under transformers' names."""

    size: TileSize = TileSize()
    max_patches: Size = 16  # tiles, that is
    resize_to_max_canvas: bool = False
    resample: Literal[2, 3] = 2
    rescale_factor: float = 1 / 255
    image_mean: Colour = GREY
    image_std: Colour = GREY
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True

    def __post_init__(self) -> None:
        if not (self.do_resize and self.do_rescale and self.do_normalize):
            raise ValueError("do_resize, do_rescale and do_normalize must be true")

    @property
    def side(self) -> int:
        return self.size.height

    def canvas(self, image: Extent) -> Extent:
        """Of those that hold the image, the tightest. If none does, the one that shrinks it least."""
        counts = range(1, self.max_patches + 1)
        grids = ((rows, columns) for rows in counts for columns in counts if rows * columns <= self.max_patches)
        canvases = (Extent(rows * self.side, columns * self.side) for rows, columns in grids)
        scales = {each: min(each.height / image.height, each.width / image.width) for each in canvases}
        upscales = [scale for scale in scales.values() if scale >= 1]
        best = min(upscales) if upscales and not self.resize_to_max_canvas else max(scales.values())
        return min((each for each, scale in scales.items() if scale == best), key=math.prod)

    def fit(self, image: Extent, canvas: Extent) -> Extent:
        """The image's size on the canvas. Unless it is to fill that, it grows only as far as one tile."""
        bounds = canvas
        if not self.resize_to_max_canvas:
            bounds = Extent(*(min(max(length, self.side), most) for length, most in zip(image, canvas, strict=True)))
        tall, wide = bounds.height / image.height, bounds.width / image.width
        if wide < tall:
            return Extent(max(1, int(image.height * wide)), bounds.width)
        return Extent(bounds.height, max(1, int(image.width * tall)))

    def tiles(self, image: Image.Image, canvas: Extent) -> Tensor:
        """[tiles, 3, side, side]: row by row, and then a thumbnail if there are several."""
        pixels, side = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None], self.side
        fitted = self.fit(Extent(image.height, image.width), canvas)
        margins = (0, canvas.width - fitted.width, 0, canvas.height - fitted.height)
        [padded] = functional.pad(self._resize(pixels, fitted), margins)
        tiles = cut(padded, side, side).flatten(0, 1)
        if len(tiles) > 1:
            tiles = torch.cat([tiles, self._resize(pixels, Extent(side, side))])
        # The model was trained on pixels that were normalised in bfloat16.
        mean, deviation = torch.tensor([self.image_mean, self.image_std], dtype=torch.bfloat16)[..., None, None]
        return tiles.bfloat16().mul(self.rescale_factor).sub(mean).div(deviation)

    def _resize(self, pixels: Tensor, extent: Extent) -> Tensor:
        return functional.interpolate(pixels, extent, mode=RESAMPLINGS[self.resample], antialias=True)


class Llama4Processor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        nested = read_json(origin.folder / "processor_config.json").get("image_processor")
        self._tiling = msgspec.convert(nested or read_json(origin.folder / "preprocessor_config.json"), Llama4Tiling)
        vision = transformers.Llama4VisionConfig.from_dict(origin.config()["vision_config"])
        self._tile = PATCH * int(self._tiling.side // vision.patch_size * vision.pixel_shuffle_ratio) ** 2
        self.placeholders = {"image": Placeholders(MARKER, PATCH)}

    def process(self, content: Image.Image, mm_data: MultiModalData) -> ProcessedItem:
        canvas = self._tiling.canvas(Extent(content.height, content.width))
        rows, columns = (length // self._tiling.side for length in canvas)
        row = "<|tile_x_separator|>".join([self._tile] * columns) + "<|tile_y_separator|>"
        grid = row * rows if rows * columns > 1 else ""
        expansion = f"<|image_start|>{grid}{MARKER}{self._tile}<|image_end|>"
        return ProcessedItem(expansion, {"pixel_values": self._tiling.tiles(content, canvas)})


class Llama4(MultiModalEncoder):
    """A ViT over an image's tiles and over its thumbnail, with neighbouring patches folded into one token."""

    processor_class = Llama4Processor

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        """Here the encoder is an attribute of the top-level model, and not of its inner `model`."""
        text = {"hidden_size": config["text_config"]["hidden_size"], "num_hidden_layers": 0, "vocab_size": 3}
        settings = transformers.Llama4Config(text_config=text, vision_config=config["vision_config"])
        return load_module(transformers.Llama4ForConditionalGeneration, settings, tensors, self.dtype)
