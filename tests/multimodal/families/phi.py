"""Tiny Phi-4-multimodal checkpoints, in both layouts, and their reference."""

import json
import math
import re

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support.tiny import TEMPLATE, edit_json, randomize
from tests.support.vision import SIGLIP, TEXT, tokenizer_with

SIDE, PATCH, MOST_CROPS = 24, 4, 6
# By an image's width and height: the columns and rows of crops that transformers gives it, and its size on them.
LAYOUTS = {(70, 41): ((3, 2), (72, 42)), (33, 90): ((1, 3), (24, 65)), (24, 24): ((1, 1), (24, 24))}
VISION = SIGLIP | {"num_hidden_layers": 3, "image_size": SIDE, "crop_size": SIDE, "patch_size": PATCH}
AUDIO = {
    "hidden_size": 20, "intermediate_size": 28, "num_blocks": 2, "num_attention_heads": 2, "ext_pw_out_channel": 20,
    "depthwise_separable_out_channel": 20, "nemo_conv_channels": 6, "bias_max_distance": 9,
}  # fmt: skip
ADAPTERS = {"vision": {"r": 5, "lora_alpha": 3}, "speech": {"r": 7, "lora_alpha": 2}}
CONFORMER = {
    "attention_dim": 20, "attention_heads": 2, "linear_units": 28, "num_blocks": 2, "ext_pw_out_channel": 20,
    "depthwise_seperable_out_channel": 20, "nemo_conv_settings": {"conv_channels": 6}, "causal": True,
    "relative_attention_bias_args": {"t5_bias_max_distance": 9, "type": "t5"}, "input_layer": "nemo_conv",
    "encoder_embedding_config": {"input_size": 80}, "activation_checkpointing": {"interval": 1}, "chunk_size": -1,
}  # fmt: skip
EMBEDDERS = {
    "embedding_cls": "image_audio",
    "audio_embd_layer": {"embedding_cls": "audio", "compression_rate": 8, "downsample_rate": 1, "use_qformer": False},
    "image_embd_layer": {"embedding_cls": "tune_image", "crop_size": SIDE, "hd_transform_order": "sub_glb"},
}
PUBLISHERS_NAMES = {
    r"(feed_forward_\w+)\.gate_up_proj": r"\1.net.0.linear", r"(feed_forward_\w+)\.down_proj": r"\1.net.2",
    r"(encoders.*)\.o_proj": r"\1.linear_out", r"(encoders.*)\.([qkv])_proj": r"\1.linear_\2",
    "img_projection_up": "img_projection.0", "img_projection_down": "img_projection.2",
    "global_img_feature_extensor": "glb_GN", "sub_img_feature_extensor": "sub_GN",
    r"up_proj_for_(speech|vision).*\.": r"audio_projection.\1.0.",
    r"down_proj_for_(speech|vision).*\.": r"audio_projection.\1.2.",
    r"^(model\.layers\..*_proj)\.weight": r"\1.base_layer.weight",
}  # fmt: skip


def crop(image):
    """Stands in for transformers' image processor, which needs torchvision."""
    (columns, rows), (width, height) = LAYOUTS[image.size]
    pixels = torch.tensor(np.array(image)).movedim(2, 0)[None]
    pixels = functional.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
    canvas = functional.pad(pixels, (0, columns * SIDE - width, 0, rows * SIDE - height), value=255) / 127.5 - 1
    crops, masks = [functional.interpolate(canvas, (SIDE, SIDE), mode="bicubic")[0]], [torch.ones(6, 6)]
    for top in range(0, rows * SIDE, SIDE):
        for left in range(0, columns * SIDE, SIDE):
            crops.append(canvas[0, :, top : top + SIDE, left : left + SIDE])
            corners = torch.arange(0, SIDE, PATCH)
            masks.append(torch.outer(top + corners < height, left + corners < width).float())
    tokens = math.ceil(height / 8) * (math.ceil(width / 8) + 1) + 1 + 3 * 4
    return torch.stack(crops), torch.stack(masks), [rows * SIDE, columns * SIDE], tokens


class Phi4Reference:
    """transformers' model. A LoRA is merged into its weights for each prompt that calls for it."""

    vocab = TEXT["vocab_size"]

    def __init__(self, tokens):
        self.marker, self.sound_marker = self.tokens = tokens
        self.tokenizer = tokenizer_with(*tokens)
        self.tokenizer.chat_template = TEMPLATE  # like the publisher's, it knows only text
        image_id, sound_id = self.tokenizer.convert_tokens_to_ids(tokens)
        config = transformers.Phi4MultimodalConfig(
            **TEXT, partial_rotary_factor=0.5, tie_word_embeddings=True,
            vision_config=VISION | {"image_token_id": image_id}, audio_config=AUDIO | {"audio_token_id": sound_id},
        )  # fmt: skip
        torch.manual_seed(0)
        self.model = randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        scaling = self.model.model.embed_tokens_extend.audio_embed.encoder.encoder_embedding
        scaling.global_mean.normal_(15, 1), scaling.global_invstd.normal_(0.3, 0.05)
        shapes = {name: each.shape for name, each in self.model.state_dict().items()}
        self.adapters = {
            adapter: {
                name: (torch.randn(own["r"], shape[1]) / shape[1] ** 0.5, torch.randn(shape[0], own["r"]) / 3)
                for name, shape in shapes.items()
                if re.match(r"model\.layers.*_proj", name)
            }
            for adapter, own in ADAPTERS.items()
        }

    def adapter_tensors(self, adapter, name_format):
        return {
            name_format.format(stem=name.removesuffix(".weight"), half=half): tensor
            for name, pair in self.adapters[adapter].items()
            for half, tensor in zip("AB", pair, strict=True)
        }

    def logprobs(self, text, images, output_ids, sounds=()):
        """Sounds must be equally long: transformers' conformer does not hide the padding of shorter ones."""
        inputs, image_tokens, sound_tokens = {}, [], []
        if images:
            crops, masks, sizes, image_tokens = zip(*map(crop, images), strict=True)
            inputs["image_pixel_values"] = torch.nn.utils.rnn.pad_sequence(crops, batch_first=True)
            inputs["image_attention_mask"] = torch.nn.utils.rnn.pad_sequence(masks, batch_first=True, padding_value=1)
            inputs["image_sizes"] = torch.tensor(sizes)
        if sounds:
            inputs |= transformers.Phi4MultimodalFeatureExtractor()(list(sounds), 16000, return_tensors="pt")
            sound_tokens = inputs["audio_embed_sizes"].tolist()
        markers = (self.marker, self.sound_marker)
        for marker, token, counts in zip(markers, self.tokens, (image_tokens, sound_tokens), strict=True):
            first, *others = text.split(marker)
            text = first + "".join(token * count + after for count, after in zip(counts, others, strict=True))
        prompt = self.tokenizer.encode(text)
        weights = dict(self.model.named_parameters())
        if adapter := "vision" if images else "speech" if sounds else None:
            scale = ADAPTERS[adapter]["lora_alpha"] / ADAPTERS[adapter]["r"]
            weights |= {name: weights[name] + scale * up @ down for name, (down, up) in self.adapters[adapter].items()}
        with torch.no_grad():
            first = torch.func.functional_call(self.model, weights, torch.tensor([prompt]), inputs)
            rest = torch.func.functional_call(self.model, weights, torch.tensor([output_ids]), {"cache": first.cache})
        return prompt, torch.cat([first.logits[0, -1:], rest.logits[0, :-1]]).log_softmax(-1)

    def save(self, folder):
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        settings = {"size": {"height": SIDE, "width": SIDE}, "patch_size": PATCH, "dynamic_hd": MOST_CROPS}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"audio_compression_rate": 8}))


def save(folder):
    reference = Phi4Reference(["<|image|>", "<|audio|>"])
    reference.save(folder)
    edit_json(folder / "tokenizer_config.json", image_token="<|image|>", audio_token="<|audio|>")
    for adapter, settings in ADAPTERS.items():
        (own := folder / f"{adapter}-lora").mkdir()
        (own / "adapter_config.json").write_text(json.dumps(settings | {"alpha_pattern": {}, "use_rslora": False}))
        tensors = reference.adapter_tensors(adapter, "base_model.model.{stem}.lora_{half}.weight")
        save_file(tensors, own / "adapter_model.safetensors")
    return reference


def save_as_published(folder):
    """The publisher's code fixes the vision encoder's sizes, so a tiny one keeps transformers' way to give them."""
    reference = Phi4Reference(["<|endoftext10|>", "<|endoftext11|>"])
    reference.marker, reference.sound_marker = "<|image_1|>", "<|audio_1|>"
    reference.save(folder)
    tensors = load_file(folder / "model.safetensors")
    for pattern, replacement in PUBLISHERS_NAMES.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    for adapter in ADAPTERS:
        tensors |= reference.adapter_tensors(adapter, f"{{stem}}.lora_{{half}}.{adapter}.weight")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(
        folder / "config.json", ["audio_config", "rope_parameters"], architectures=["Phi4MMForCausalLM"],
        model_type="phi4mm", audio_processor={"name": "cascades", "config": CONFORMER}, embd_layer=EMBEDDERS,
        vision_lora=ADAPTERS["vision"], speech_lora=ADAPTERS["speech"], partial_rotary_factor=0.5,
        sliding_window=262144,
    )  # fmt: skip
    return reference


CASES = {"phi4_multimodal": save, "phi4mm": save_as_published}
