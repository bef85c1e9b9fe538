"""MiniCPM-o's processor and encoders: MiniCPM-V's for images, and Whisper for audio."""

import math
from typing import Any

import torch
import transformers
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional

from headrace.contract.multimodal import Modality, MultiModalData, Placeholders, Samples
from headrace.models import Checkpoint
from headrace.models.config import Size
from headrace.models.families.minicpm_mm import MiniCPMV, MiniCPMVProcessor
from headrace.models.loader.weight_mapping import drop
from headrace.models.multimodal.custom_code import filled, read_settings, take
from headrace.models.multimodal.encoder import load_module
from headrace.models.multimodal.processor import Inputs, Origin, ProcessedItem

MARKER = "(<audio>./</audio>)"
PLACEHOLDER = "<|audio|>"  # the publisher writes <unk>, as for images, but the model sees neither
STRIDE = 2  # frames of a spectrogram for one of Whisper's states
STATES_A_SECOND = 50


class AudioSettings(Struct, frozen=True):
    audio_config: dict[str, Any]
    audio_pool_step: Size = 2
    audio_chunk_length: float = 1.0  # seconds: a state sees its own chunk and the earlier ones, or all if not positive
    init_audio: bool = True
    init_vision: bool = True

    def __post_init__(self) -> None:
        if not self.init_vision:
            raise ValueError("init_vision must be true")


class MiniCPMOProcessor(MiniCPMVProcessor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.audio = read_settings(AudioSettings, origin)
        self._extractor = transformers.WhisperFeatureExtractor.from_pretrained(origin.folder)
        self.sampling_rate = self._extractor.sampling_rate
        if self.audio.init_audio:
            self.placeholders = {**self.placeholders, "audio": Placeholders(MARKER, PLACEHOLDER, f"{MARKER}\n")}

    def process(self, content: Any, mm_data: MultiModalData) -> ProcessedItem:
        if mm_data.modality == "image":
            return super().process(content, mm_data)
        frames, step = self._spectrogram(content), self.audio.audio_pool_step
        tokens, each_second = math.ceil(frames.shape[1] / STRIDE) // step, STATES_A_SECOND // step
        seconds = (PLACEHOLDER * min(each_second, tokens - first) for first in range(0, tokens, each_second))
        return ProcessedItem("".join(f"<|audio_start|>{second}<|audio_end|>" for second in seconds), {"frames": frames})

    def _spectrogram(self, samples: Samples) -> Tensor:
        """[bands, frames]. Each of Whisper's windows is scaled by its own loudest frame."""
        extractor = self._extractor
        windows = [
            samples[first : first + extractor.n_samples] for first in range(0, len(samples), extractor.n_samples)
        ]
        padded = extractor(windows, sampling_rate=self.sampling_rate, return_tensors="pt").input_features
        return torch.cat([*padded], 1)[:, : math.ceil(len(samples) / extractor.hop_length)]


class MiniCPMO(MiniCPMV):
    """MiniCPM-V, and Whisper's encoder for audio. The parts that make speech are left out."""

    processor_class = MiniCPMOProcessor
    processor: MiniCPMOProcessor

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        drop(checkpoint, r"tts\.")
        return super().read(checkpoint)

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        whisper_tensors, projection_tensors = take(tensors, "apm."), take(tensors, "audio_projection_layer.")
        module = super().build(config, tensors)
        if self.processor.audio.init_audio:
            settings = transformers.WhisperConfig.from_dict(self.processor.audio.audio_config)
            kind, size = transformers.models.whisper.modeling_whisper.WhisperEncoder, config["hidden_size"]
            projection = {"linear1": nn.Linear(settings.d_model, size), "linear2": nn.Linear(size, size)}
            module.projection = filled(nn.ModuleDict(projection), projection_tensors, self.dtype)
            module.whisper = load_module(kind, settings, whisper_tensors, self.dtype)
        return module

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        if modality == "image":
            return super().vectors(modality, inputs)
        windows = inputs["frames"].split(STRIDE * self.module.whisper.max_source_positions, 1)
        states, projection = torch.cat([self._encode_audio(window) for window in windows]), self.module.projection
        step = self.processor.audio.audio_pool_step
        projected: Tensor = projection.linear2(projection.linear1(states).relu())
        return projected.unfold(0, step, step).mean(-1)

    def _encode_audio(self, frames: Tensor) -> Tensor:
        """Whisper's own forward pass takes only full windows, and no mask."""
        whisper, seconds = self.module.whisper, self.processor.audio.audio_chunk_length
        states = functional.gelu(whisper.conv2(functional.gelu(whisper.conv1(frames)))).T
        count = len(states)
        chunks = torch.arange(count, device=self.device) // (int(seconds * STATES_A_SECOND) if seconds > 0 else count)
        mask = states.new_zeros(1, 1, count, count).masked_fill(chunks > chunks[:, None], -torch.inf)
        hidden = states[None] + whisper.embed_positions.weight[:count]
        for layer in whisper.layers:
            hidden = layer(hidden, mask)
        encoded: Tensor = whisper.layer_norm(hidden[0])
        return encoded
