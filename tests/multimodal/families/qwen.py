"""Tiny Qwen2-VL, Qwen2.5-VL and Qwen3-VL checkpoints and their references."""

from functools import partial

import transformers

from tests.support.vision import TEXT, HFReference, tokenizer_with, without_video

TOKENS = {
    "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>", "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}  # fmt: skip
VIT = {"depth": 3, "num_heads": 2, "patch_size": 4}
MERGED = VIT | {"hidden_size": 24, "intermediate_size": 44, "out_hidden_size": TEXT["hidden_size"]}
WINDOWED = MERGED | {"window_size": 16, "fullatt_block_indexes": [1]}
DEEP = MERGED | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25}
ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 2, 3]}
QWEN3 = {"head_dim": 24, "rope_parameters": ROPE | {"mrope_section": [6, 3, 3], "mrope_interleaved": True}}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}


def save(folder, name, vision, text):
    tokenizer = tokenizer_with(**TOKENS)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=256, max_pixels=2500)
    processor = without_video(getattr(transformers, f"{name.removesuffix('Moe')}Processor"))(images, tokenizer)
    config = getattr(transformers, f"{name}Config")(
        text_config=TEXT | {"rope_parameters": ROPE} | text,
        vision_config=vision,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS.items()},
    )
    return HFReference(folder, config, processor, "<|vision_start|><|image_pad|><|vision_end|>")


CASES = {
    "qwen2_vl": partial(save, name="Qwen2VL", vision=VIT | {"embed_dim": 24, "hidden_size": 72}, text={}),
    "qwen2_5_vl": partial(save, name="Qwen2_5_VL", vision=WINDOWED, text={}),
    "qwen3_vl": partial(save, name="Qwen3VL", vision=DEEP, text=QWEN3),
    "qwen3_vl_moe": partial(save, name="Qwen3VLMoe", vision=DEEP, text=QWEN3 | EXPERTS),
}
