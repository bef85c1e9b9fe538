"""Llama 3.2 Vision (Mllama): its image processor, and the vision encoder that the decoder cross-attends to."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor

from headrace.contract.multimodal import Modality, MultiModalData, MultiModalItem, MultiModalSpec
from headrace.errors import StartupError
from headrace.models import Checkpoint
from headrace.models.families.mllama import EXTRA_EMBEDDINGS
from headrace.models.loader.checkpoint import EMBEDDING
from headrace.models.loader.multimodal import language_name
from headrace.models.multimodal.encoder import CrossAttnStates, MultiModalEncoder
from headrace.models.multimodal.processor import Inputs, ProcessedItem, TransformersProcessor

KEPT_ROWS = 1 + EXTRA_EMBEDDINGS  # those of a language model whose vocabulary is cut to one token


class MllamaProcessor(TransformersProcessor):
    def process(self, content: Any, mm_data: MultiModalData) -> ProcessedItem:
        made = self.backend.image_processor([[content]], return_tensors="pt")
        inputs = {name: made[name] for name in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")}
        return ProcessedItem(self.placeholders["image"].marker, inputs)

    def prefix_salt(self, media: Sequence[MultiModalItem]) -> str:
        """The tokens before the first image attend to all of them."""
        return str([item.key.hex() for item in media])


class Mllama(MultiModalEncoder):
    """A ViT over a fixed number of tiles, some of them padding. An image takes one token, and is attended to."""

    processor_class = MllamaProcessor

    @property
    def spec(self) -> MultiModalSpec:
        vision = self.module.vision_model
        return MultiModalSpec(cross_attn_length=vision.max_num_tiles * vision.num_patches)

    def uses(self, name: str) -> bool:
        return language_name(name) in (None, EMBEDDING)

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Also the embedding's last rows, which the image's token is among."""
        names = [name for name in checkpoint.tensors if language_name(name) == EMBEDDING]
        for name in names:
            table = checkpoint.tensors[name]
            rows, width = table.shape
            skipped = (rows - KEPT_ROWS) * width * table.dtype.itemsize
            checkpoint.tensors[name] = table._replace(offset=table.offset + skipped, shape=(KEPT_ROWS, width))
        return super().read(checkpoint) | dict(checkpoint.read_whole(names, torch.device("cpu")))

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        settings = transformers.MllamaConfig.from_dict(deepcopy(config))
        self._row = settings.image_token_index - settings.text_config.vocab_size - EXTRA_EMBEDDINGS  # from the end
        if not -KEPT_ROWS <= self._row < 0:
            raise StartupError("image_token_index in config.json is not among the ids that follow the vocabulary")
        return super().build(config, tensors)

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        embedding: Tensor = self.module.language_model.embed_tokens.weight[self._row]
        return embedding[None]

    def cross_attn_states(self, inputs: Inputs) -> CrossAttnStates:
        [[tiles]] = self.module.multi_modal_projector(self.module.vision_model(**inputs).last_hidden_state)
        return CrossAttnStates(tiles.flatten(0, 1), tiles.shape[1] * int((inputs["aspect_ratio_mask"] == 0).sum()))
