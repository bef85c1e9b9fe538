"""Tiny LLaVA-NeXT and LLaVA-OneVision checkpoints, in both layouts, and their references."""

import json
import re
from functools import partial

import transformers
from safetensors.torch import save_file

from tests.support.tiny import edit_json
from tests.support.vision import SIGLIP, TEXT, HFReference, tokenizer_with, without_video

TILE = {"height": 14, "width": 14}  # which leaves two pixels beside the patches, as SigLIP's does
ENCODER = SIGLIP | {"num_hidden_layers": 3, "image_size": 14, "patch_size": 4}
CANVASES = [[14, 28], [28, 14], [28, 42], [56, 28]]


def save_next(folder, decoder="llama"):
    tokenizer = tokenizer_with("<image>")
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": 14}, crop_size=TILE, image_grid_pinpoints=CANVASES
    )
    config = transformers.LlavaNextConfig(
        text_config=TEXT | {"model_type": decoder},
        vision_config=ENCODER | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=CANVASES,
    )
    processor = transformers.LlavaNextProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)
    reference = HFReference(folder, config, processor, "<image>")
    reference.processor.image_processor = images  # Pillow's, even where torchvision is there
    return reference


def save_onevision(folder):
    """A wide picture alone has more patches than two tiles hold, and so is shrunk."""
    tokenizer = tokenizer_with("<image>", "<video>")
    images = transformers.LlavaOnevisionImageProcessorPil(
        size=TILE, image_grid_pinpoints=CANVASES, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    config = transformers.LlavaOnevisionConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=ENCODER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=CANVASES,
        vision_aspect_ratio="anyres_max_2",
    )
    processor = without_video(transformers.LlavaOnevisionProcessor)(
        images, tokenizer, num_image_tokens=9, vision_feature_select_strategy="full", vision_aspect_ratio="anyres_max_2"
    )
    reference = HFReference(folder, config, processor, "<image>")
    reference.processor.image_processor = images  # Pillow's, even where torchvision is there
    return reference


def save_as_authors(folder, save, architecture):
    """A flat config that only names its encoder, no files for a processor, and other names for the tensors."""
    reference = save(folder)
    settings, tensors = reference.model.config, {}
    for name, tensor in reference.model.state_dict().items():
        name = name.replace("language_model.", "").replace("vision_tower.", "vision_tower.vision_tower.vision_model.")
        name = re.sub(r"multi_modal_projector.linear_(\d)", lambda found: f"mm_projector.{2 * int(found[1]) - 2}", name)
        tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    (folder / "processor_config.json").unlink()
    encoder = settings.vision_config.to_dict()
    if encoder.pop("vision_use_head", None) is not None:  # SigLIP is named whole, but stored without its last layer
        encoder["num_hidden_layers"] += 1
    (folder / "encoder").mkdir()
    (folder / "encoder/config.json").write_text(json.dumps({"vision_config": encoder}))
    config = TEXT | {
        "architectures": [architecture], "model_type": "llava", "mm_vision_tower": str(folder / "encoder"),
        "image_aspect_ratio": getattr(settings, "vision_aspect_ratio", "anyres"),
        "image_grid_pinpoints": [canvas[::-1] for canvas in CANVASES], "mm_patch_merge_type": "spatial_unpad",
        "mm_projector_type": "mlp2x_gelu", "mm_resampler_type": None, "mm_use_im_start_end": False,
        "mm_vision_select_feature": "patch", "mm_vision_select_layer": -2,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    added = {index: token.__getstate__() for index, token in reference.processor.tokenizer.added_tokens_decoder.items()}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    return reference


CASES = {
    "llava_next": partial(save_next, decoder="mistral"),
    "llava_onevision": save_onevision,
    "llava_next_authors": partial(save_as_authors, save=save_next, architecture="LlavaLlamaForCausalLM"),
    "llava_onevision_authors": partial(save_as_authors, save=save_onevision, architecture="LlavaQwenForCausalLM"),
}
