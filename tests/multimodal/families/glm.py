"""A tiny GLM-4V MoE checkpoint and its reference."""

import transformers

from tests.support.vision import TEXT, HFReference, tokenizer_with, without_video

TOKENS = {
    "image_start": "<|begin_of_image|>", "image": "<|image|>", "image_end": "<|end_of_image|>",
    "video_start": "<|begin_of_video|>", "video": "<|video|>", "video_end": "<|end_of_video|>",
}  # fmt: skip
EXPERTS = {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 2, 3], "partial_rotary_factor": 0.5}
VIT = {"depth": 2, "num_heads": 2, "hidden_size": 24, "intermediate_size": 44, "image_size": 20, "patch_size": 4}


def save(folder):
    tokenizer = tokenizer_with(*TOKENS.values())
    images = transformers.Glm4vImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 5000})
    config = transformers.Glm4vMoeConfig(
        text_config=TEXT | EXPERTS | {"head_dim": 24, "rope_parameters": ROPE},
        vision_config=VIT | {"out_hidden_size": TEXT["hidden_size"]},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS.items()},
    )
    processor = without_video(transformers.Glm4vProcessor)(images, tokenizer)
    return HFReference(folder, config, processor, "<|begin_of_image|><|image|><|end_of_image|>")


CASES = {"glm4v_moe": save}
