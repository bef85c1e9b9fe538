"""Image cropping for Phi-4-multimodal, whose image processor in transformers needs torchvision."""

import math
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import functional

from headrace.models.multimodal.custom_code import cut
from headrace.models.multimodal.processor import Inputs

if TYPE_CHECKING:  # audio is served without Pillow
    from PIL.Image import Image

SHORTEST_SIDE = 10  # pixels, once an image is resized


class CropSize(Struct, frozen=True):
    height: int = 448
    width: int = 448

    def __post_init__(self) -> None:
        if self.height != self.width:
            raise ValueError("crops must be square")


class Cropping(Struct, frozen=True):
    """The fields are those of preprocessor_config.json."""

    size: CropSize = CropSize()
    patch_size: int = 14
    dynamic_hd: int = 36  # the most crops
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    resample: Literal[3] = 3  # bicubic, for the overview
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of crops: enough to cover the image, or else the permitted ones nearest to its shape."""
        side, most = self.size.height, self.dynamic_hd
        columns, rows = math.ceil(width / side), math.ceil(height / side)
        if columns * rows <= most:
            return columns, rows

        def rank(grid: tuple[int, int]) -> tuple[float, int]:
            """Of equal shapes, the largest that the image has over half the pixels for, or else the smallest."""
            crops = math.prod(grid)
            return abs(width / height - grid[0] / grid[1]), -crops if 2 * width * height > crops * side**2 else crops

        grids = ((columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1))
        return min(grids, key=rank)

    def __call__(self, image: "Image") -> Inputs:
        """An overview, and then the crops of a white canvas that has the image in its top left corner."""
        side, patch = self.size.height, self.patch_size
        columns, rows = self.grid(*image.size)
        across, down = columns * side / image.width, rows * side / image.height
        if across < down:
            height, width = int(image.height * across), columns * side
        else:
            height, width = rows * side, int(image.width * down)
        if min(height, width) < SHORTEST_SIDE:
            raise ValueError(f"it is too narrow: {image.width} x {image.height} would become {width} x {height}")
        pixels = torch.from_numpy(np.array(image)).movedim(2, 0)[None]
        canvas = torch.full((1, 3, rows * side, columns * side), 255.0)
        canvas[..., :height, :width] = functional.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
        mean, deviation = torch.tensor([self.image_mean, self.image_std])[:, :, None, None]
        canvas.mul_(self.rescale_factor).sub_(mean).div_(deviation)
        covered = torch.zeros(1, 1, rows * side // patch, columns * side // patch, dtype=torch.bool)
        covered[..., : math.ceil(height / patch), : math.ceil(width / patch)] = True

        overview, masks = functional.interpolate(canvas, (side, side), mode="bicubic"), _crops(covered, side // patch)
        masks = torch.cat([torch.ones_like(masks[:1]), masks])[:, 0]
        # Squares of four patches become a token. Each line of them ends in one more, and one precedes the overview.
        pooled = masks[:, ::2, ::2]
        lines = pooled[0, :, 0].sum() + pooled[1::columns, :, 0].sum()
        return {
            "image_pixel_values": torch.cat([overview, _crops(canvas, side)])[None],
            "image_sizes": torch.tensor(canvas.shape[2:]),
            "image_attention_mask": masks[None],
            "tokens": int(pooled.sum() + lines) + 1,
        }


def _crops(canvas: Tensor, side: int) -> Tensor:
    return cut(canvas[0], side, side).flatten(0, 1)
