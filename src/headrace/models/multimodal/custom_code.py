"""Helpers for families whose processor and encoder exist only as remote code, which is never run."""

from typing import TYPE_CHECKING, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from headrace.config.hf_config import read_json
from headrace.errors import StartupError
from headrace.models.multimodal.processor import Origin
from headrace.quoting import some

if TYPE_CHECKING:  # audio is served without Pillow
    from PIL.Image import Image

Settings = TypeVar("Settings")
Module = TypeVar("Module", bound=nn.Module)

Colour = tuple[float, float, float]
GREY: Colour = (0.5, 0.5, 0.5)


def read_settings(kind: type[Settings], origin: Origin, file: str = "config.json") -> Settings:
    if not (origin.folder / file).is_file():
        raise StartupError(f"the checkpoint has no {file}")
    try:
        return msgspec.convert(origin.config() if file == "config.json" else read_json(origin.folder / file), kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{file} is not supported: {error}") from None


def normalized(image: "Image", mean: Colour, deviation: Colour) -> Tensor:
    """[3, height, width]"""
    return ((torch.from_numpy(np.array(image)) / 255 - torch.tensor(mean)) / torch.tensor(deviation)).permute(2, 0, 1)


def cut(pixels: Tensor, height: int, width: int) -> Tensor:
    """From [3, all its height, all its width] to [rows, columns, 3, height, width]."""
    return pixels.unfold(1, height, height).unfold(2, width, width).permute(1, 2, 0, 3, 4)


def take(tensors: dict[str, Tensor] | None, prefix: str) -> dict[str, Tensor] | None:
    """Removes one part's tensors, and gives them without its prefix."""
    if tensors is None:
        return None
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def from_timm(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """timm fuses a layer's three projections, and keeps its positions as a batch of one. transformers does neither."""
    converted: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if ".qkv." in name:
            names = (name.replace("qkv", f"{part}_proj") for part in "qkv")
            converted |= dict(zip(names, tensor.chunk(3), strict=True))
        else:
            converted[name] = tensor[0] if "position_embedding" in name else tensor
    return converted


def filled(module: Module, tensors: dict[str, Tensor] | None, dtype: torch.dtype) -> Module:
    """Without `tensors`, it keeps its random weights."""
    if tensors is not None:
        wanted = {name: tensor.shape for name, tensor in module.state_dict().items()}
        given = {name: tensor.shape for name, tensor in tensors.items()}
        if wrong := {name for name, _ in wanted.items() ^ given.items()}:
            raise StartupError(f"these tensors are missing, unused or misshapen for the config: {some(wrong)}")
        module.load_state_dict(tensors, assign=True)
    return module.to(dtype)
