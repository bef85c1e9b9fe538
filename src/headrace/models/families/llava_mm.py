"""LLaVA-NeXT and LLaVA-OneVision. A checkpoint in their authors' layout is first described in transformers' terms."""

import math
import re
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.image_processing_utils import select_best_resolution
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.llava_next.modeling_llava_next import unpad_image

from headrace.config.hf_config import read_json
from headrace.contract.multimodal import MultiModalData, Placeholders
from headrace.errors import StartupError
from headrace.models import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.multimodal.custom_code import GREY, read_settings
from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Origin, ProcessedItem, Processor

MARKER = "<image>"
TOLERATED_EXCESS = 1.1  # of a grid's side over its limit, before OneVision shrinks it
ENCODERS: dict[str, dict[str, Any]] = {  # the authors' configs give only these names
    "clip-vit-large-patch14-336": {
        "model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
        "num_attention_heads": 16, "image_size": 336, "patch_size": 14,
    },
    "siglip-so400m-patch14-384": {
        "model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27,
        "num_attention_heads": 16, "image_size": 384, "patch_size": 14,
    },
}  # fmt: skip


class LlavaProcessor(Processor):
    """It counts tokens from the model's config, because older processor files do not say enough."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.config = self.describe(origin)
        self._settings = transformers.CONFIG_MAPPING[self.config["model_type"]].from_dict(self.config)
        self._is_onevision = isinstance(self._settings, transformers.LlavaOnevisionConfig)
        kinds = (transformers.LlavaNextImageProcessorPil, transformers.LlavaOnevisionImageProcessorPil)
        self._images = self.load(origin, kinds[self._is_onevision])
        few = int(self._is_onevision)
        self.placeholders = {"image": Placeholders(MARKER, self.placeholder(origin), inline=f"{MARKER}\n", few=few)}

    def describe(self, origin: Origin) -> dict[str, Any]:
        return origin.config()

    def load(self, origin: Origin, kind: Any) -> Any:
        return kind.from_pretrained(origin.folder)

    def placeholder(self, origin: Origin) -> str:
        return MARKER

    def process(self, content: Image.Image, mm_data: MultiModalData) -> ProcessedItem:
        tiled = mm_data.among_few or not self._is_onevision
        # OneVision's processor leaves an image whole when it sees another in the same prompt.
        made = self._images([[content] if tiled else [content, Image.new("RGB", (2, 2))]], return_tensors="pt")
        side = self._settings.vision_config.image_size // self._settings.vision_config.patch_size
        rows, columns = self._grid(content, side) if tiled else (1, 0)
        tokens = side * side + rows * (columns + 1)  # the thumbnail, and then rows that each end in a newline
        return ProcessedItem(
            self.placeholders["image"].placeholder * tokens, {name: each[:1] for name, each in made.items()}
        )

    def _grid(self, image: Image.Image, side: int) -> tuple[int, int]:
        """The rows and columns of patches that show the image, and not its padding. A tile has `side` of each."""
        size = (image.height, image.width)
        canvas = select_best_resolution(size, self._settings.image_grid_pinpoints)
        patches = [length // self._settings.vision_config.image_size * side for length in canvas]
        _, rows, columns = unpad_image(torch.empty(0, *patches), size).shape
        if self._is_onevision:
            most_tiles = int(self._settings.vision_aspect_ratio.removeprefix("anyres_max_"))
            if (excess := math.sqrt(rows * columns / (most_tiles * side**2))) > TOLERATED_EXCESS:
                return int(rows // excess), int(columns // excess)
        return rows, columns


class Llava(MultiModalEncoder):
    """CLIP or SigLIP over an image's thumbnail and over its tiles, whose patches are joined again into rows."""

    processor_class = LlavaProcessor


class AuthorsConfig(msgspec.Struct, frozen=True):
    hidden_size: int
    num_attention_heads: int
    mm_vision_tower: str
    mm_projector_type: Literal["mlp2x_gelu"]
    mm_patch_merge_type: Literal["spatial_unpad"]
    image_aspect_ratio: str
    image_grid_pinpoints: list[tuple[int, int]]  # width, height
    mm_vision_select_layer: int = -2
    mm_vision_select_feature: Literal["patch"] = "patch"
    mm_resampler_type: None = None
    mm_use_im_start_end: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"anyres(_max_\d+)?", self.image_aspect_ratio):
            raise ValueError(f"image_aspect_ratio is {self.image_aspect_ratio}, and not anyres or anyres_max_N")
        if self.mm_use_im_start_end:
            raise ValueError("mm_use_im_start_end is not supported")

    def encoder(self, folder: Path) -> dict[str, Any]:
        """Only its settings. The checkpoint holds the weights, which were trained further."""
        local = read_json(folder / self.mm_vision_tower / "config.json")
        found = local.get("vision_config", local) or ENCODERS.get(Path(self.mm_vision_tower).name, {})
        if found.get("model_type") not in ("clip_vision_model", "siglip_vision_model"):
            known = f"{', '.join(ENCODERS)} or the folder of a CLIP or SigLIP"
            raise StartupError(f"mm_vision_tower is {self.mm_vision_tower}, and not {known}")
        return dict(found)


class AuthorsLlavaProcessor(LlavaProcessor):
    def describe(self, origin: Origin) -> dict[str, Any]:
        config = read_settings(AuthorsConfig, origin)
        encoder = config.encoder(origin.folder)
        features = {"vision_feature_layer": config.mm_vision_select_layer, "vision_feature_select_strategy": "default"}
        if encoder["model_type"] == "siglip_vision_model":  # whatever the config selects, its last layer was cut off
            encoder |= {"num_hidden_layers": encoder["num_hidden_layers"] - 1, "vision_use_head": False}
            features = {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
        kind = "Next" if config.image_aspect_ratio == "anyres" else "Onevision"
        return features | {
            "architectures": [f"Llava{kind}ForConditionalGeneration"],
            "model_type": f"llava_{kind.lower()}",
            "text_config": {"hidden_size": config.hidden_size, "num_attention_heads": config.num_attention_heads},
            "vision_config": encoder,
            "vision_aspect_ratio": config.image_aspect_ratio,
            "image_grid_pinpoints": [[height, width] for width, height in config.image_grid_pinpoints],
        }

    def load(self, origin: Origin, kind: Any) -> Any:
        encoder = self.config["vision_config"]
        is_clip = encoder["model_type"] == "clip_vision_model"
        mean, deviation = (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD) if is_clip else (GREY, GREY)
        tile = dict.fromkeys(("height", "width"), encoder["image_size"])
        canvases = self.config["image_grid_pinpoints"]
        return kind(size=tile, crop_size=tile, image_mean=mean, image_std=deviation, image_grid_pinpoints=canvases)

    def placeholder(self, origin: Origin) -> str:
        """The authors cut prompts at the marker, so it need not be a token. Then one that no text needs stands in."""
        tokenizer = read_json(origin.folder / "tokenizer_config.json")
        added, vocabulary = tokenizer.get("added_tokens_decoder", {}), origin.config()["vocab_size"]
        if any(token["content"] == MARKER and int(token_id) < vocabulary for token_id, token in added.items()):
            return MARKER
        if not (spare := tokenizer.get("unk_token") or tokenizer.get("pad_token")):
            raise StartupError(f"tokenizer_config.json has no {MARKER}, unk_token or pad_token to stand for an image")
        return str(spare["content"] if isinstance(spare, dict) else spare)


class AuthorsLlava(MultiModalEncoder):
    processor_class = AuthorsLlavaProcessor
    processor: AuthorsLlavaProcessor

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        projector = {
            r"mm_projector\.0": "multi_modal_projector.linear_1",
            r"mm_projector\.2": "multi_modal_projector.linear_2",
        }
        rename(checkpoint, {r"vision_tower\.vision_tower\.vision_model": "vision_tower", **projector})
        return super().read(checkpoint)

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        return super().build(self.processor.config, tensors)
