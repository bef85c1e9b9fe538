"""A tiny Gemma 3 checkpoint and its reference."""

import transformers

from tests.support.vision import SIGLIP, TEXT, HFReference, tokenizer_with


def save(folder, **cropping):
    """The window is narrower than an image, so a token sees further ahead than back."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = tokenizer_with(**names)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 40, "width": 40}, **cropping)
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = transformers.Gemma3Config(
        text_config=TEXT | {"head_dim": 24, "sliding_window": 19, "layer_types": layers},
        vision_config=SIGLIP | {"image_size": 40, "patch_size": 4},
        mm_tokens_per_image=25,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()},
    )
    return HFReference(
        folder, config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=25), "<start_of_image>"
    )


CASES = {"gemma3": save}
