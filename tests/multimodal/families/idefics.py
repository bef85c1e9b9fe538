"""Tiny Idefics3 and SmolVLM checkpoints and their references."""

from unittest.mock import patch

import transformers

from tests.support.vision import SIGLIP, TEXT, HFReference, tokenizer_with, without_video

TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def save(folder, name):
    tokenizer = tokenizer_with(*TILES, "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>")
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    images = getattr(transformers, f"{name}ImageProcessorPil")(**sizes)
    with patch("transformers.models.smolvlm.processing_smolvlm.num2words", str):  # only for video
        kind = without_video(getattr(transformers, f"{name}Processor"))
        processor = kind(images, tokenizer, *[None] * (name == "SmolVLM"), image_seq_len=9)
    config = getattr(transformers, f"{name}Config")(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=SIGLIP | {"image_size": 24, "patch_size": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=TEXT["pad_token_id"],
    )
    return HFReference(folder, config, processor, "<image>")


CASES = {"idefics3": lambda folder: save(folder, "Idefics3"), "smolvlm": lambda folder: save(folder, "SmolVLM")}
