"""A tiny MiniCPM-o checkpoint, and its reference in plain torch."""

import math

import numpy as np
import torch
import transformers
from torch.nn import functional

from tests.multimodal.families.minicpm import CONFIG, DECODER, SIZE, SLICING, TOKENS, MiniCPMV
from tests.support.published import attention
from tests.support.tiny import random_model
from tests.support.vision import tokenizer_with

RATE, WINDOW, BANDS, WIDTH, HEADS = 16000, 3, 20, 18, 3  # the window is in seconds
WHISPER = {
    "model_type": "whisper", "d_model": WIDTH, "encoder_attention_heads": HEADS, "encoder_ffn_dim": 4 * WIDTH,
    "encoder_layers": 2, "num_mel_bins": BANDS, "max_source_positions": 50 * WINDOW, "max_length": 448,
}  # fmt: skip
SPECTROGRAM = {"feature_size": BANDS, "chunk_length": WINDOW}


class MiniCPMO(MiniCPMV):
    def expand_audio(self, samples):
        windows = np.split(samples, range(WINDOW * RATE, len(samples), WINDOW * RATE))
        features = torch.cat([self.encode_audio(window) for window in windows])
        seconds = ("<|audio|>" * len(second) for second in features.split(25))
        return "".join(f"<|audio_start|>{second}<|audio_end|>" for second in seconds), features

    def encode_audio(self, samples):
        extractor = transformers.WhisperFeatureExtractor(**SPECTROGRAM)
        made = extractor(samples, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt")
        x = made.input_features[0, :, : made.attention_mask.sum()]
        for stride in (1, 2):
            kernel = self.weight(f"apm.conv{stride}.weight", WIDTH, len(x), 3)
            x = functional.gelu(functional.conv1d(x, kernel, self.weight(f"apm.conv{stride}.bias", WIDTH), stride, 1))
        x = x.T + self.weight("apm.embed_positions.weight", 50 * WINDOW, WIDTH)[: x.shape[1]]
        mask = torch.zeros(len(x), len(x))
        for state in range(len(x)):
            mask[state, 50 * math.ceil((state + 1) / 50) :] = -torch.inf
        for layer in (f"apm.layers.{index}" for index in range(WHISPER["encoder_layers"])):
            normed = self.layer_norm(f"{layer}.self_attn_layer_norm", x, 1e-5)
            qkv = (self.linear(f"{layer}.self_attn.{part}_proj", normed, WIDTH, part != "k") for part in "qkv")
            x = x + self.linear(f"{layer}.self_attn.out_proj", attention(*qkv, HEADS, mask), WIDTH, True)
            normed = self.layer_norm(f"{layer}.final_layer_norm", x, 1e-5)
            x = x + self.two_layers([f"{layer}.fc1", f"{layer}.fc2"], normed, 4 * WIDTH, WIDTH, "none")
        x = self.linear("audio_projection_layer.linear1", self.layer_norm("apm.layer_norm", x, 1e-5), SIZE, True)
        return functional.avg_pool1d(self.linear("audio_projection_layer.linear2", x.relu(), SIZE, True).T, 2).T


def save(folder):
    """Its SigLIP has one layer fewer than the config counts, as `drop_vision_last_layer` says."""
    tokenizer = tokenizer_with(*TOKENS, "<|audio_start|>", "<|audio|>", "<|audio_end|>")
    reference = MiniCPMO(tokenizer, random_model("qwen2", **DECODER))
    reference.expand_audio(np.zeros(RATE, np.float32))
    config = CONFIG | {
        "architectures": ["MiniCPMO"], "model_type": "minicpmo", "audio_config": WHISPER, "audio_chunk_length": 1.0,
        "drop_vision_last_layer": True, "vision_config": CONFIG["vision_config"] | {"num_hidden_layers": 3},
    }  # fmt: skip
    files = {"config.json": config, "preprocessor_config.json": SLICING | SPECTROGRAM}
    return reference.save(folder, "llm.", files, ["tts.model.layers.0.mlp.up_proj.weight", "tts.dvae.coef"])


CASES = {"minicpm-o": save}
