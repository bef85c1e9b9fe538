"""A tiny Llama 4 checkpoint and its reference."""

import json

import numpy as np
import torch
import transformers
from transformers.image_processing_utils import BaseImageProcessor, BatchFeature

from tests.support.vision import SIGLIP, TEXT, HFReference, tokenizer_with

SIDE = 24
TOKENS = ["<|image_start|>", "<|image_end|>", "<|image|>", "<|patch|>", "<|tile_x_separator|>", "<|tile_y_separator|>"]
# By an image's height and width: the tiles that transformers' processor gives it, and the size that it has on them.
LAYOUTS = {(41, 70): ((2, 3), (41, 70)), (90, 33): ((3, 2), (72, 26))}
EXPERTS = {"num_local_experts": 5, "intermediate_size_mlp": 52, "interleave_moe_layer_step": 2}
LAYERS = {"head_dim": 20, "attention_chunk_size": 37, "no_rope_layer_interval": 3, "floor_scale": 11}
ADAPTER = {"intermediate_size": 96, "projector_input_dim": 28, "projector_output_dim": 28, "vision_output_dim": 28}


class Tiler(BaseImageProcessor):
    """Stands in for transformers' image processor, which needs torchvision."""

    def __call__(self, images, **_):
        tiles, grids = [], []
        for image in images:
            (rows, columns), (height, width) = LAYOUTS[image.height, image.width]
            canvas = torch.zeros(3, rows * SIDE, columns * SIDE)
            canvas[:, :height, :width] = resize(image, height, width)
            tiles += [tile for row in canvas.split(SIDE, dim=1) for tile in row.split(SIDE, dim=2)]
            tiles.append(resize(image, SIDE, SIDE))
            grids.append([rows, columns])
        pixels = (torch.stack(tiles).bfloat16() * (1 / 255) - 0.5) / 0.5
        return BatchFeature({"pixel_values": pixels.float(), "aspect_ratios": torch.tensor(grids)})


def resize(image, height, width):
    pixels = torch.tensor(np.array(image)).movedim(2, 0)[None]
    return torch.nn.functional.interpolate(pixels, (height, width), mode="bilinear", antialias=True)[0].float()


def save(folder):
    tokenizer = tokenizer_with(*TOKENS)
    config = transformers.Llama4Config(
        text_config=TEXT | EXPERTS | LAYERS,
        vision_config=SIGLIP | ADAPTER | {"image_size": SIDE, "patch_size": 4},
        image_token_index=tokenizer.convert_tokens_to_ids("<|patch|>"),
    )
    reference = HFReference(folder, config, transformers.Llama4Processor(Tiler(), tokenizer, patch_size=4), "<|image|>")
    (folder / "processor_config.json").write_text(json.dumps({"patch_size": 4, "processor_class": "Llama4Processor"}))
    settings = {"size": {"height": SIDE, "width": SIDE}, "max_patches": 6, "resize_to_max_canvas": False, "resample": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return reference


CASES = {"llama4": save}
