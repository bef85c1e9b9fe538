"""A tiny Kimi-VL checkpoint, and its reference in plain torch."""

import math

import torch
from PIL import Image
from torch.nn import functional

from tests.support.moe import EXPERTS, LATENT
from tests.support.published import RemoteCodeReference, attention, pixels_of
from tests.support.tiny import random_model
from tests.support.vision import SIGLIP, TEXT, template, tokenizer_with

PATCH, TABLE, LIMIT = 5, 6, 110  # of the shared tests' pictures, the wide one is over the limit
WIDTH, HEADS = SIGLIP["hidden_size"], SIGLIP["num_attention_heads"]
MEAN, DEVIATION = (0.4, 0.5, 0.6), (0.3, 0.5, 0.4)
DECODER = TEXT | EXPERTS | LATENT | {
    "q_lora_rank": None, "n_routed_experts": 7, "n_shared_experts": 2, "n_group": 1, "topk_group": 1,
    "first_k_dense_replace": 1, "routed_scaling_factor": 2.446, "norm_topk_prob": True, "rms_norm_eps": 1e-5,
    "rope_theta": 800000.0,
}  # fmt: skip


class KimiVL(RemoteCodeReference):
    marker = placeholder = "<|media_pad|>"

    def expand_image(self, image, number, count):
        width, height = image.size
        if (patches := (width // PATCH) * (height // PATCH)) > LIMIT:
            width, height = (int(side * math.sqrt(LIMIT / patches)) for side in image.size)
        canvas = Image.new("RGB", (width + -width % (2 * PATCH), height + -height % (2 * PATCH)))
        canvas.paste(image.resize((width, height), Image.Resampling.BICUBIC))
        x = self.layer_norm("multi_modal_projector.pre_norm", self.encode(pixels_of(canvas, MEAN, DEVIATION)), 1e-5)
        merged = torch.cat([x[row::2, column::2] for row in (0, 1) for column in (0, 1)], -1).flatten(0, 1)
        names = ["multi_modal_projector.linear_1", "multi_modal_projector.linear_2"]
        return self.placeholder * len(merged), self.two_layers(names, merged, 4 * WIDTH, TEXT["hidden_size"], "none")

    def encode(self, pixels):
        x = self.patches("vision_tower.patch_embed.proj", pixels, PATCH, WIDTH)
        rows, columns, _ = x.shape
        table = self.weight("vision_tower.patch_embed.pos_emb.weight", TABLE, TABLE, WIDTH, deviation=1.0)
        table = functional.interpolate(table.permute(2, 0, 1)[None], (rows, columns), mode="bicubic")
        x = (x + table[0].permute(1, 2, 0)).flatten(0, 1)
        rates = [10000 ** (-index / (WIDTH // HEADS)) for index in range(0, WIDTH // HEADS, 4)]
        positions = [(column, row) for row in range(rows) for column in range(columns)]
        angles = torch.tensor([[axis * rate for rate in rates for axis in position] * HEADS for position in positions])

        def rope(vectors):
            product = torch.complex(vectors[:, 0::2], vectors[:, 1::2]) * torch.exp(1j * angles)
            return torch.view_as_real(product).flatten(1)

        for block in (f"vision_tower.encoder.blocks.{index}" for index in range(SIGLIP["num_hidden_layers"])):
            normed = self.layer_norm(f"{block}.norm0", x, 1e-5)
            queries, keys, values = self.linear(f"{block}.wqkv", normed, 3 * WIDTH, True).chunk(3, 1)
            x = x + self.linear(f"{block}.wo", attention(rope(queries), rope(keys), values, HEADS), WIDTH, True)
            normed = self.layer_norm(f"{block}.norm1", x, 1e-5)
            x = x + self.two_layers(
                [f"{block}.mlp.fc0", f"{block}.mlp.fc1"], normed, SIGLIP["intermediate_size"], WIDTH
            )
        return self.layer_norm("vision_tower.encoder.final_layernorm", x, 1e-5).view(rows, columns, -1)


def save(folder):
    tokenizer = tokenizer_with("<|media_start|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>")
    tokenizer.chat_template = template(KimiVL.marker)
    vision = {"patch_size": PATCH, "init_pos_emb_height": TABLE, "init_pos_emb_width": TABLE, "model_type": "moonvit"}
    config = {
        "architectures": ["KimiVLForConditionalGeneration"],
        "model_type": "kimi_vl",
        "text_config": DECODER | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "rope_scaling": None},
        "vision_config": SIGLIP | vision | {"merge_kernel_size": [2, 2]},
    }
    images = {
        "in_token_limit": LIMIT,
        "patch_size": PATCH,
        "pad_input": True,
        "image_mean": MEAN,
        "image_std": DEVIATION,
    }
    files = {"config.json": config, "preprocessor_config.json": images}
    derived = ["language_model.model.layers.0.self_attn.rotary_emb.inv_freq"]
    return KimiVL(tokenizer, random_model("deepseek_v3", **DECODER)).save(folder, "language_model.", files, derived)


CASES = {"kimi-vl": save}
