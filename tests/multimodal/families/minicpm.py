"""A tiny MiniCPM-V checkpoint, and its reference in plain torch."""

import math

import torch
from PIL import Image

from tests.support.published import RemoteCodeReference, attention, pixels_of
from tests.support.tiny import random_model
from tests.support.vision import SIGLIP, TEXT, tokenizer_with

SIZE, QUERIES = 384, 3  # the resampler has a head for each 128
PATCH, TABLE, RESOLUTION, MOST_SLICES = 4, 10, 26, 7
WIDTH, HEADS = SIGLIP["hidden_size"], SIGLIP["num_attention_heads"]
MEAN, DEVIATION = (0.4, 0.5, 0.6), (0.3, 0.5, 0.4)
DECODER = TEXT | {"hidden_size": SIZE, "num_hidden_layers": 2, "rope_theta": 1000000.0}
TOKENS = ["<unk>", "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"]
SLICING = {
    "max_slice_nums": MOST_SLICES, "scale_resolution": RESOLUTION, "patch_size": PATCH, "use_image_id": True,
    "image_feature_size": QUERIES, "norm_mean": MEAN, "norm_std": DEVIATION, "slice_mode": True, "version": 2.6,
}  # fmt: skip
CONFIG = DECODER | {
    "architectures": ["MiniCPMV"], "model_type": "minicpmv", "version": 2.6, "query_num": QUERIES,
    "drop_vision_last_layer": False, "sliding_window": 16, "use_sliding_window": False,
    "vision_config": SIGLIP | {"model_type": "siglip", "image_size": TABLE * PATCH, "patch_size": PATCH},
}  # fmt: skip


def nearest(length, multiple):
    return max(multiple, multiple * round(length / multiple))


def resized(width, height):
    new_height = int(RESOLUTION / math.sqrt(width / height))
    return nearest(int(new_height * (width / height)), PATCH), nearest(new_height, PATCH)


def slices_of(image):
    """Row by row."""
    wanted = min(MOST_SLICES, math.ceil(image.width * image.height / RESOLUTION**2))
    choices = [
        (abs(math.log(image.width / image.height) - math.log(columns / rows)), columns * rows, columns, rows)
        for columns in range(1, 10)
        for rows in range(1, 10)
        if 1 < columns * rows <= MOST_SLICES and abs(columns * rows - wanted) <= 1
    ]
    if wanted <= 1:
        return []
    *_, columns, rows = min(choices)
    width, height = resized(nearest(image.width, columns) / columns, nearest(image.height, rows) / rows)
    image = image.resize((width * columns, height * rows), Image.Resampling.BICUBIC)
    lefts, tops = range(0, image.width, width), range(0, image.height, height)
    return [[image.crop((left, top, left + width, top + height)) for left in lefts] for top in tops]


def sincos(position):
    angles = position / 10000 ** (torch.arange(SIZE // 4) / (SIZE // 4))
    return [angles.sin(), angles.cos()]


class MiniCPMV(RemoteCodeReference):
    marker, placeholder = "(<image>./</image>)", "<unk>"

    def expand_image(self, image, number, count):
        slices, pads = slices_of(image), self.placeholder * QUERIES
        lines = ["".join(f"<slice>{pads}</slice>" for _ in row) for row in slices]
        views = [image.resize(resized(*image.size), Image.Resampling.BICUBIC), *(one for row in slices for one in row)]
        features = torch.cat([self.resample(self.encode(view)) for view in views])
        return f"<image_id>{number}</image_id><image>{pads}</image>" + "\n".join(lines), features

    def encode(self, view):
        grid = self.patches("vpm.embeddings.patch_embedding", pixels_of(view, MEAN, DEVIATION), PATCH, WIDTH)
        table = self.weight("vpm.embeddings.position_embedding.weight", TABLE**2, WIDTH, deviation=1.0)
        edges = torch.arange(1 / TABLE, 1.0, 1 / TABLE)
        steps = 1 / torch.tensor(grid.shape[:2], dtype=torch.int32)
        rows, columns = ((torch.arange(0, 1 - 1e-6, step)[:, None] >= edges).sum(1) for step in steps)
        x = (grid + table.view(TABLE, TABLE, -1)[rows][:, columns]).flatten(0, 1)
        for layer in (f"vpm.encoder.layers.{index}" for index in range(SIGLIP["num_hidden_layers"])):
            normed = self.layer_norm(f"{layer}.layer_norm1", x, 1e-6)
            qkv = (self.linear(f"{layer}.self_attn.{part}_proj", normed, WIDTH, True) for part in "qkv")
            x = x + self.linear(f"{layer}.self_attn.out_proj", attention(*qkv, HEADS), WIDTH, True)
            normed = self.layer_norm(f"{layer}.layer_norm2", x, 1e-6)
            x = x + self.two_layers(
                [f"{layer}.mlp.fc1", f"{layer}.mlp.fc2"], normed, SIGLIP["intermediate_size"], WIDTH
            )
        return self.layer_norm("vpm.post_layernorm", x, 1e-6).view_as(grid)

    def resample(self, grid):
        rows, columns, _ = grid.shape
        positions = [torch.cat(sincos(column) + sincos(row)) for row in range(rows) for column in range(columns)]
        x = self.layer_norm("resampler.ln_kv", self.linear("resampler.kv_proj", grid.flatten(0, 1), SIZE), 1e-6)
        queries = self.layer_norm("resampler.ln_q", self.weight("resampler.query", QUERIES, SIZE), 1e-6)
        matrices = self.weight("resampler.attn.in_proj_weight", 3 * SIZE, SIZE, deviation=0.07).chunk(3)
        biases = self.weight("resampler.attn.in_proj_bias", 3 * SIZE).chunk(3)
        qkv = map(torch.nn.functional.linear, (queries, x + torch.stack(positions), x), matrices, biases)
        x = self.linear("resampler.attn.out_proj", attention(*qkv, SIZE // 128), SIZE, True)
        return self.layer_norm("resampler.ln_post", x, 1e-6) @ self.weight("resampler.proj", SIZE, SIZE, deviation=0.05)


def save(folder):
    reference = MiniCPMV(tokenizer_with(*TOKENS), random_model("qwen2", **DECODER))
    return reference.save(folder, "llm.", {"config.json": CONFIG, "preprocessor_config.json": SLICING})


CASES = {"minicpm-v": save}
