"""Tiny DeepSeek-VL2 checkpoints, and their reference in plain torch."""

from functools import partial

import torch
from PIL import ImageOps
from torch.nn import functional

from tests.support.moe import EXPERTS, GROUPS, LATENT
from tests.support.published import RemoteCodeReference, attention, pixels_of
from tests.support.tiny import random_model
from tests.support.vision import TEXT, tokenizer_with

TILE, PATCH, WIDTH, HEADS, INNER = 22, 4, 24, 2, 89  # as in the real ones, pixels are left over, and patches are odd
SIZE, MEAN, DEVIATION = TEXT["hidden_size"], (0.4, 0.5, 0.6), (0.3, 0.5, 0.4)
CANVASES = [(TILE * columns, TILE * rows) for columns in range(1, 7) for rows in range(1, 7) if columns * rows <= 6]
SMALL = TEXT | EXPERTS | LATENT | {
    "q_lora_rank": None, "n_routed_experts": 7, "n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 1,
    "topk_group": 1, "topk_method": "greedy",
}  # fmt: skip
TINY = SMALL | {"use_mla": False, "kv_lora_rank": None, "qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "v_head_dim": 0}
LARGE = SMALL | GROUPS | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}


def best_canvas(width, height):
    kept = {}
    for canvas in CANVASES:
        scale = min(canvas[0] / width, canvas[1] / height)
        kept[canvas] = min(width * height, int(scale * width) * int(scale * height))
    best = [canvas for canvas in CANVASES if kept[canvas] == max(kept.values())]
    return sorted(best, key=lambda canvas: canvas[0] * canvas[1])[0]


class DeepseekVL2(RemoteCodeReference):
    marker = placeholder = "<image>"
    whole_first = True

    def expand_image(self, image, number, count):
        whole = self.lay_out(image, (TILE, TILE))
        tiles = self.lay_out(image, best_canvas(*image.size)) if count <= 2 else whole
        first, last = (whole, tiles) if self.whole_first else (tiles, whole)
        features = torch.cat([first, self.weight("view_seperator", SIZE)[None], last])
        return self.placeholder * len(features), features

    def lay_out(self, image, canvas):
        padded = ImageOps.pad(image, canvas, color=tuple(int(each * 255) for each in MEAN))
        lines = []
        for band in pixels_of(padded, MEAN, DEVIATION).split(TILE, 1):
            for line in torch.cat([self.encode(tile) for tile in band.split(TILE, 2)], 1):
                lines += [line, self.weight("image_newline", SIZE)[None]]
        return torch.cat(lines)

    def encode(self, tile):
        x = self.patches("vision.patch_embed.proj", tile, PATCH, WIDTH).flatten(0, 1)
        x = x + self.weight("vision.pos_embed", 1, 25, WIDTH)[0]
        for block in ("vision.blocks.0", "vision.blocks.1"):
            qkv = self.linear(f"{block}.attn.qkv", self.layer_norm(f"{block}.norm1", x, 1e-6), 3 * WIDTH, True)
            x = x + self.linear(f"{block}.attn.proj", attention(*qkv.chunk(3, 1), HEADS), WIDTH, True)
            normed = self.layer_norm(f"{block}.norm2", x, 1e-6)
            x = x + self.two_layers([f"{block}.mlp.fc1", f"{block}.mlp.fc2"], normed, INNER, WIDTH)
        square = torch.zeros(6, 6, WIDTH)
        square[:5, :5] = self.layer_norm("vision.norm", x, 1e-6).view(5, 5, -1)
        merged = functional.unfold(square.permute(2, 0, 1), 2, stride=2).T
        return self.two_layers(["projector.layers.0", "projector.layers.2"], merged, SIZE, SIZE, "none").view(3, 3, -1)


def llama_with_experts():
    model = random_model("llama", **TEXT | {"num_key_value_heads": 6})
    for layer, donor in zip(model.model.layers, random_model("deepseek_v2", **SMALL).model.layers, strict=True):
        layer.mlp = donor.mlp
    return model


def save(language, make_decoder, folder, global_view_pos="head"):
    """Like the real ones, it names no architecture and has no chat template."""
    tokenizer = tokenizer_with("<image>", "<|User|>", "<|Assistant|>")
    tokenizer.chat_template = None
    reference = DeepseekVL2(tokenizer, make_decoder())
    reference.whole_first = global_view_pos == "head"
    vision = {"image_size": TILE, "patch_size": PATCH, "width": WIDTH, "heads": HEADS, "layers": 2, "mlp_ratio": 3.7362}
    config = {
        "model_type": "deepseek_vl_v2", "tile_tag": "2D", "global_view_pos": global_view_pos, "vision_config": vision,
        "language_config": language | {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"},
        "projector_config": {"input_dim": WIDTH, "n_embed": SIZE}, "candidate_resolutions": CANVASES,
    }  # fmt: skip
    tiling = {"candidate_resolutions": CANVASES, "image_mean": MEAN, "image_std": DEVIATION, "sft_format": "deepseek"}
    files = {"config.json": config, "processor_config.json": tiling}
    return reference.save(folder, "language.", files, ["vision.attn_pool.latent"])


CASES = {
    "deepseek-vl2-tiny": partial(save, TINY, llama_with_experts),
    "deepseek-vl2-small": partial(save, SMALL, partial(random_model, "deepseek_v2", **SMALL), global_view_pos="tail"),
    "deepseek-vl2": partial(save, LARGE, partial(random_model, "deepseek_v3", **LARGE)),
}
