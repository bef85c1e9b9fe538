"""MiniCPM-V 2.6's image processor and vision encoder."""

import math
from typing import TYPE_CHECKING, Any

import torch
import transformers
from msgspec import Struct
from torch import Tensor, nn

from headrace.contract.multimodal import ExpandedPlaceholder, Modality, MultiModalData, Placeholders
from headrace.models.config import Size
from headrace.models.multimodal.custom_code import GREY, Colour, cut, filled, normalized, read_settings, take
from headrace.models.multimodal.encoder import MultiModalEncoder, load_module
from headrace.models.multimodal.processor import Inputs, Origin, ProcessedItem, Processor

if TYPE_CHECKING:  # audio is served without Pillow
    from PIL.Image import Image

MARKER = "(<image>./</image>)"
RESAMPLER_HEAD = 128
WAVELENGTH_BASE = 10000


class MiniCPMVConfig(Struct, frozen=True):
    hidden_size: Size
    vision_config: dict[str, Any]
    version: float = 2.6
    query_num: Size = 64
    drop_vision_last_layer: bool = True

    def __post_init__(self) -> None:
        if self.version != 2.6:  # the others have the same architecture's name, and other encoders or decoders
            raise ValueError(f"its version is {self.version}, and only 2.6 is served")


class Slicing(Struct, frozen=True):
    """Sizes are (width, height), and grids (columns, rows)."""

    max_slice_nums: Size = 9
    scale_resolution: Size = 448  # a view has about the area of a square with this side
    patch_size: Size = 14
    slice_mode: bool = True
    norm_mean: Colour = GREY
    norm_std: Colour = GREY
    use_image_id: bool = False
    unk: str = "<unk>"
    im_start: str = "<image>"
    im_end: str = "</image>"
    slice_start: str = "<slice>"
    slice_end: str = "</slice>"
    im_id_start: str = "<image_id>"
    im_id_end: str = "</image_id>"

    def __post_init__(self) -> None:
        if not self.slice_mode:
            raise ValueError("slice_mode must be true")

    def grid(self, width: int, height: int) -> tuple[int, int] | None:
        """Of those with about the image's area, the nearest to its shape. None if it fits in one view."""
        needed = min(math.ceil(width * height / self.scale_resolution**2), self.max_slice_nums)
        if needed == 1:
            return None
        counts = range(max(needed - 1, 2), min(needed + 1, self.max_slice_nums) + 1)
        grids = [(across, count // across) for count in counts for across in range(1, count + 1) if not count % across]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))

    def view_size(self, width: int, height: int) -> tuple[int, int]:
        """Of about that shape, in whole patches."""
        aspect, patch = width / height, self.patch_size
        height = int(self.scale_resolution / math.sqrt(aspect))
        return patch * _parts(int(height * aspect), patch), patch * _parts(height, patch)


class MiniCPMVProcessor(Processor):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.architecture = read_settings(MiniCPMVConfig, origin)
        self._slicing = read_settings(Slicing, origin, "preprocessor_config.json")
        self.placeholders = {"image": Placeholders(MARKER, self._slicing.unk, f"{MARKER}\n")}

    def process(self, content: Any, mm_data: MultiModalData) -> ProcessedItem:
        """The whole image is the first view, and a large one's slices follow."""
        slicing = self._slicing
        features = slicing.unk * self.architecture.query_num
        expansion = slicing.im_start + features + slicing.im_end
        inputs = {"whole": self._pixels(content, *slicing.view_size(*content.size))[None]}
        if grid := slicing.grid(*content.size):
            columns, rows = grid
            width, height = slicing.view_size(_parts(content.width, columns), _parts(content.height, rows))
            inputs["slices"] = cut(self._pixels(content, columns * width, rows * height), height, width).flatten(0, 1)
            expansion += "\n".join([(slicing.slice_start + features + slicing.slice_end) * columns] * rows)
        return ProcessedItem(expansion, inputs)

    def expand_placeholder(self, mm_data: MultiModalData, number: int) -> ExpandedPlaceholder:
        slicing, expanded = self._slicing, super().expand_placeholder(mm_data, number)
        if slicing.use_image_id and mm_data.modality == "image":
            return expanded._replace(text=f"{slicing.im_id_start}{number}{slicing.im_id_end}{expanded.text}")
        return expanded

    def _pixels(self, image: "Image", width: int, height: int) -> Tensor:
        return normalized(image.resize((width, height)), self._slicing.norm_mean, self._slicing.norm_std)


class Resampler(nn.Module):
    """Learnt queries attend to a view's patches, so a view of any size gives the same number of tokens."""

    def __init__(self, queries: int, size: int, patch_features: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(queries, size))
        self.kv_proj = nn.Identity() if patch_features == size else nn.Linear(patch_features, size, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(size, eps=1e-6) for _ in range(3))
        self.attn = nn.MultiheadAttention(size, size // RESAMPLER_HEAD, batch_first=True)
        self.proj = nn.Parameter(torch.randn(size, size) * size**-0.5)

    def forward(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        """From [views, rows * columns, features] to [views, queries, size]."""
        values = self.ln_kv(self.kv_proj(patches))
        keys = values + self._positions(rows, columns).to(values.dtype)
        queries = self.ln_q(self.query).expand(len(patches), -1, -1)
        resampled: Tensor = self.ln_post(self.attn(queries, keys, values, need_weights=False)[0]) @ self.proj
        return resampled

    def _positions(self, rows: int, columns: int) -> Tensor:
        """Sines and cosines of each patch's column, and then of its row."""
        quarter, device = len(self.proj) // 4, self.proj.device
        coordinates = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).to(device)
        angles = coordinates[..., None] * WAVELENGTH_BASE ** (-torch.arange(quarter, device=device) / quarter)
        return torch.cat([angles.sin(), angles.cos()], -1).flatten(1)


class MiniCPMV(MultiModalEncoder):
    """SigLIP over views of any shape, and a resampler."""

    processor_class = MiniCPMVProcessor
    processor: MiniCPMVProcessor

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        architecture = self.processor.architecture
        fields = architecture.vision_config | {"model_type": "siglip_vision_model", "vision_use_head": False}
        settings = transformers.SiglipVisionConfig.from_dict(fields)
        settings.num_hidden_layers -= architecture.drop_vision_last_layer
        siglip = load_module(transformers.SiglipVisionModel, settings, take(tensors, "vpm."), self.dtype)
        resampler = Resampler(architecture.query_num, architecture.hidden_size, settings.hidden_size)
        module = filled(nn.ModuleDict({"resampler": resampler}), tensors, self.dtype)
        module.siglip = siglip
        return module

    def vectors(self, modality: Modality, inputs: Inputs) -> Tensor:
        return torch.cat([self._encode(views) for views in inputs.values()]).flatten(0, 1)

    def _encode(self, views: Tensor) -> Tensor:
        siglip, embeddings = self.module.siglip, self.module.siglip.embeddings
        patches = embeddings.patch_embedding(views)
        rows, columns = patches.shape[2:]
        side = siglip.config.image_size // siglip.config.patch_size
        cells = (_cells(rows, side)[:, None] * side + _cells(columns, side)).flatten().to(self.device)
        hidden = siglip.encoder(patches.flatten(2).mT + embeddings.position_embedding(cells)).last_hidden_state
        resampled: Tensor = self.module.resampler(siglip.post_layernorm(hidden), rows, columns)
        return resampled


def _parts(length: int, part: int) -> int:
    return max(round(length / part), 1)


def _cells(patches: int, side: int) -> Tensor:
    """Where patches start, along a side of the table of positions.

    Many start on the very edge of a cell, and there the model was trained on what these roundings give.
    """
    starts = torch.arange(0, 1 - 1e-6, float(1 / torch.tensor(patches)))
    return torch.bucketize(starts, torch.arange(1 / side, 1, 1 / side), right=True)
