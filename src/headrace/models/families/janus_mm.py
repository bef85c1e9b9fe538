"""Janus's image processor and vision encoder. The tensors that generate images are never read."""

from typing import Any, Literal

import msgspec
import transformers
from PIL import Image
from torch import Tensor
from transformers.models.janus.modeling_janus import JanusPreTrainedModel, JanusVisionAlignerMLP, JanusVisionModel

from headrace.config.hf_config import read_json
from headrace.contract.multimodal import Modality, MultiModalData, Placeholders
from headrace.errors import StartupError
from headrace.models import Checkpoint
from headrace.models.loader.weight_mapping import drop, rename
from headrace.models.multimodal.custom_code import from_timm
from headrace.models.multimodal.encoder import MultiModalEncoder, load_module
from headrace.models.multimodal.processor import Inputs, Origin, ProcessedItem, Processor

MARKER = "<image_placeholder>"
SIGLIP_LAYERS = 24
AUTHORS_NAMES = {
    r"vision_tower\.blocks": "encoder.layers",
    r"vision_tower\.pos_embed": "embeddings.position_embedding.weight",
    r"vision_tower\.patch_embed\.proj": "embeddings.patch_embedding",
    r"vision_tower\.norm": "post_layernorm",
    r"\.attn\.qkv": ".self_attn.qkv",
    r"\.attn\.proj": ".self_attn.projection_layer",
    r"\.norm(\d)": r".layer_norm\1",
    r"aligner\.layers\.0": "aligner.fc1",
    r"aligner\.layers\.2": "aligner.hidden_layers.0",
}


class Encoder(JanusPreTrainedModel):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_model = JanusVisionModel(config)
        self.aligner = JanusVisionAlignerMLP(config)
        self.post_init()


class JanusProcessor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.vision = self.describe(origin.config())
        self.images = self.load(origin)
        self.placeholders = {"image": Placeholders(MARKER, MARKER, inline=f"{MARKER}\n")}

    def describe(self, config: dict[str, Any]) -> Any:
        return transformers.JanusVisionConfig.from_dict(config["vision_config"])

    def load(self, origin: Origin) -> Any:
        return transformers.JanusImageProcessorPil.from_pretrained(origin.folder)

    def process(self, content: Image.Image, mm_data: MultiModalData) -> ProcessedItem:
        patches = MARKER * (self.vision.image_size // self.vision.patch_size) ** 2
        return ProcessedItem(
            f"<begin_of_image>{patches}<end_of_image>", dict(self.images([content], return_tensors="pt"))
        )


class Janus(MultiModalEncoder):
    """SigLIP over the image, padded to a square."""

    processor_class = JanusProcessor
    processor: JanusProcessor

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        drop(checkpoint, r"model\.(vqmodel|generation_)")
        return {name.removeprefix("model."): tensor for name, tensor in super().read(checkpoint).items()}

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        return load_module(Encoder, self.processor.vision, tensors, self.dtype)

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        vectors: Tensor = self.module.aligner(self.module.vision_model(**inputs).last_hidden_state)
        return vectors[0]


class AuthorsEncoder(msgspec.Struct, frozen=True):
    model_name: Literal["siglip_large_patch16_384"]
    image_size: int = 336
    select_layer: int = -2
    pixel_mean: None = None
    pixel_std: None = None

    @property
    def layers(self) -> int:
        return min(SIGLIP_LAYERS, self.select_layer if self.select_layer > 0 else SIGLIP_LAYERS + self.select_layer + 1)


class AuthorsAligner(msgspec.Struct, frozen=True):
    projector_type: Literal["mlp_gelu"]
    input_dim: int
    n_embed: int
    depth: Literal[1, 2] = 1


class AuthorsJanusProcessor(JanusProcessor):
    def describe(self, config: dict[str, Any]) -> Any:
        """What the authors' config leaves to their code are transformers' defaults."""
        if "gen_vision_config" not in config:
            raise StartupError("of the models that share this architecture's name, only Janus and Janus-Pro are known")
        encoder = msgspec.convert(config["vision_config"]["params"], AuthorsEncoder)
        aligner = msgspec.convert(config["aligner_config"]["params"], AuthorsAligner)
        return transformers.JanusVisionConfig(
            hidden_size=aligner.input_dim, num_hidden_layers=encoder.layers, image_size=encoder.image_size,
            projection_dim=aligner.n_embed, depth=aligner.depth,
        )  # fmt: skip

    def load(self, origin: Origin) -> Any:
        if read_json(origin.folder / "processor_config.json").get("add_special_token"):
            raise StartupError("add_special_token in processor_config.json is not supported")
        return transformers.JanusImageProcessorPil.from_pretrained(origin.folder, do_resize=False)

    def process(self, content: Image.Image, mm_data: MultiModalData) -> ProcessedItem:
        """The authors round the shorter side down, and transformers to the nearest."""
        shares = (length / max(content.size) for length in content.size)
        width, height = (max(int(share * self.vision.image_size), self.images.min_size) for share in shares)
        return super().process(content.resize((width, height), Image.Resampling.BICUBIC), mm_data)


class AuthorsJanus(Janus):
    processor_class = AuthorsJanusProcessor

    def read(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        drop(checkpoint, r"gen_|vision_model\.vision_tower\.attn_pool")
        rename(checkpoint, AUTHORS_NAMES)
        return from_timm(super().read(checkpoint))
