"""Tiny Janus checkpoints, in transformers' layout and in the authors', and their references."""

import json
from unittest.mock import patch

import torch
import transformers

from tests.support.vision import TEXT, HFReference, tokenizer_with

TOKENS = {"boi_token": "<begin_of_image>", "image_token": "<image_placeholder>", "eoi_token": "<end_of_image>"}
VIT = {"hidden_size": 48, "num_hidden_layers": 2, "image_size": 80, "projection_dim": TEXT["hidden_size"]}
VQ_CONFIG = {
    "num_embeddings": 10, "base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1, "latent_channels": 6,
    "projection_dim": 12, "image_token_embed_dim": 12,
}  # fmt: skip
PIXELS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5] * 3, "min_size": 14}
AUTHORS_NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_model.": "vision_model.vision_tower.",
    "encoder.layers.": "blocks.",
    "self_attn.projection_layer": "attn.proj",
    "layer_norm": "norm",
    "post_layernorm": "norm",
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embedding.weight": "pos_embed",
    "model.aligner.fc1": "aligner.layers.0",
    "model.aligner.hidden_layers.0": "aligner.layers.2",
    "model.vqmodel": "gen_vision_model",
    "model.generation_": "gen_",
}


def save(folder):
    tokenizer = tokenizer_with(**TOKENS)
    images = transformers.JanusImageProcessorPil(size={"height": 80, "width": 80}, **PIXELS)
    config = transformers.JanusConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VIT,
        vq_config=VQ_CONFIG,
        image_token_id=tokenizer.convert_tokens_to_ids(TOKENS["image_token"]),
        tie_word_embeddings=False,
    )
    reference = HFReference(
        folder, config, transformers.JanusProcessor(images, tokenizer, num_image_tokens=25), "<image_placeholder>"
    )
    reference.processor.image_processor = images  # Pillow's, even where torchvision is there
    return reference


def save_as_authors(folder):
    """Pickled, with one matrix for queries, keys and values, and a pooling head that is never used."""
    reference = save(folder)
    tensors = {"vision_model.vision_tower.attn_pool.latent": torch.zeros(1, 1, 48)}
    for name, tensor in reference.model.state_dict().items():
        for theirs, authors in AUTHORS_NAMES.items():
            name = name.replace(theirs, authors)
        tensors[name] = tensor[None] if name.endswith("pos_embed") else tensor
    for name in [name for name in tensors if name.startswith("vision_model") and "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("self_attn.q_proj", "attn.qkv")] = torch.cat(parts)
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    encoder = {"image_size": 80, "model_name": "siglip_large_patch16_384", "select_feature": "same", "select_layer": 2}
    aligner = {"depth": 2, "input_dim": 48, "n_embed": TEXT["hidden_size"], "projector_type": "mlp_gelu"}
    files = {
        "config.json": {
            "model_type": "multi_modality",
            "language_config": TEXT | {"model_type": "llama"},
            "vision_config": {"cls": "CLIPVisionTower", "model_type": "vision", "params": encoder},
            "aligner_config": {"cls": "MlpProjector", "model_type": "aligner", "params": aligner},
            "gen_vision_config": {"cls": "VQ-16", "model_type": "gen_vision"},
        },
        "preprocessor_config.json": PIXELS
        | {"image_processor_type": "VLMImageProcessor", "image_size": 80, "background_color": [127, 102, 76]},
        "processor_config.json": {"add_special_token": False, "processor_class": "VLChatProcessor"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    # The authors' processor differs from transformers' only in rounding down.
    rounding_down = patch("transformers.models.janus.image_processing_pil_janus.round", int, create=True)
    reference.logprobs = rounding_down(reference.logprobs)
    return reference


CASES = {"janus": save, "janus_authors": save_as_authors}
