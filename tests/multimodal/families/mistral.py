"""A tiny Mistral 3 checkpoint and its reference."""

import importlib
import sys
from unittest.mock import patch

import transformers
from transformers.models.pixtral import image_processing_pil_pixtral

from tests.support.vision import SIGLIP, TEXT, HFReference, tokenizer_with


def processor_class():
    """Its module takes one function from another that needs torchvision. Pillow's counterpart has the same."""
    with patch.dict(
        sys.modules, {"transformers.models.pixtral.image_processing_pixtral": image_processing_pil_pixtral}
    ):
        return importlib.import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor


def save(folder):
    tokenizer = tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 56}, patch_size={"height": 4, "width": 4})
    config = transformers.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral", "head_dim": 20, "sliding_window": None},
        vision_config=SIGLIP | {"model_type": "pixtral", "image_size": 56, "patch_size": 4, "head_dim": 12},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    reference = HFReference(folder, config, processor_class()(images, tokenizer, 4, spatial_merge_size=2), "[IMG]")
    reference.processor.image_processor = images  # Pillow's, even where torchvision is there
    return reference


CASES = {"mistral3": save}
