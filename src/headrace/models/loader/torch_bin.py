"""Reads the tensors of a pytorch_model.bin, without running any pickled code."""

import re
import warnings
from pathlib import Path

import torch
from torch import Tensor

from headrace.errors import StartupError

ZIP_MAGIC = b"PK\x03\x04"


def read_pickled(path: Path) -> dict[str, Tensor]:
    """Returns contiguous tensors. A zip file is memory-mapped; the format before PyTorch 1.6 can only be read whole."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=file.read(4) == ZIP_MAGIC)
    except Exception as error:  # an unpickler that meets damage can raise nearly anything
        # torch's own message is not passed on, since it advises turning the protection off.
        if wanted := re.search(r"GLOBAL (\S+)", str(error)):
            raise StartupError(
                f"{path} asks for the code {wanted[1]}, and only tensors are ever loaded from a .bin file. "
                "Use a copy of the model in safetensors."
            ) from None
        reason = error.strerror if isinstance(error, OSError) else type(error).__name__
        raise StartupError(f"{path} is damaged or incomplete: torch cannot read it ({reason}).") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} holds a {type(content).__name__}, not tensors by name.")
    for name, tensor in content.items():
        is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
        if not isinstance(name, str) or not is_dense or tensor.is_quantized:
            raise StartupError(f"{path} holds {name}, which is not a dense tensor.")
    return {name: tensor.detach().contiguous() for name, tensor in content.items()}
