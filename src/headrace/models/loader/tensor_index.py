"""The tensor index: finds where a checkpoint's tensors are, in safetensors or .bin files or in memory."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.config.hf_config import SLICED, has_safetensors, read_shard_index, weights_file
from headrace.errors import StartupError
from headrace.models.loader.torch_bin import read_pickled

DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store this, though it follows from the config
DTYPES = {
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "I8": torch.int8, "U8": torch.uint8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip


class Stored(NamedTuple):
    path: Path
    offset: int
    name: str  # in the file
    shape: tuple[int, ...]
    number_format: str
    view: tuple[tuple[int, ...], tuple[Callable[[Tensor], Tensor], ...]] | None = None
    """If it is stored in another layout: the shape to read, and the transforms that turn that into this tensor."""
    in_memory: Tensor | None = None  # if it is in memory: the bytes that `offset` indexes, instead of the file's
    slices: tuple["Stored", ...] = ()  # if it was split among files: its equal parts, by rows or else by columns

    @property
    def is_plain(self) -> bool:
        """Whether its rows are contiguous and in order, in one file."""
        return not (self.view or self.slices or self.in_memory is not None)

    @property
    def dtype(self) -> torch.dtype:
        if self.number_format not in DTYPES:
            raise StartupError(f"{self.name} is stored as {self.number_format}, which is not supported.")
        return DTYPES[self.number_format]


def find_in_folder(folder: Path) -> dict[str, Stored]:
    """If the weights are in shards, their index alone says which tensors count, and in which file."""
    if (index := read_shard_index(folder)) is not None:
        return _without_derived(_read_shards(folder, index))
    if (single := weights_file(folder)).is_file():
        return _without_derived(read_header(single))
    if files := sorted(folder.glob(SLICED)):
        return _without_derived(_read_sliced(files))
    raise StartupError(
        f"{folder} has no {single.name}, no pytorch_model.bin and no index of either. Other formats "
        "are not supported. To run on random weights, pass --load-format dummy."
    )


def find_in_memory(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    return _without_derived({name: _in_memory(folder, name, tensor.contiguous()) for name, tensor in tensors.items()})


def read_header(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise StartupError(f"The index names the shard {path.name}, but {path.parent} does not have it.")
    if path.suffix == ".bin" and not has_safetensors(path.parent):
        return {name: _in_memory(path, name, tensor) for name, tensor in read_pickled(path).items()}
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
            return {
                name: Stored(path, file.tell() + entry["data_offsets"][0], name, tuple(entry["shape"]), entry["dtype"])
                for name, entry in entries.items()
            }
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or incomplete: {error}") from None


def _read_shards(folder: Path, index: Mapping[str, str]) -> dict[str, Stored]:
    shards = {file: read_header(folder / file) for file in sorted(set(index.values()))}
    for name, file in index.items():
        if name not in shards[file]:
            raise StartupError(f"The index says that {file} holds {name}, but it does not.")
    return {name: shards[file][name] for name, file in index.items()}


def _read_sliced(files: list[Path]) -> dict[str, Stored]:
    """A rank's slice of a tensor is named `name@rank`. Only the family knows along which axis they join."""
    tensors: dict[str, Stored] = {}
    for path in files:
        rank = path.stem.rpartition("-")[2]
        for name, stored in read_header(path).items():
            if (earlier := tensors.setdefault(name if rank == "common" else f"{name}@{rank}", stored)) is not stored:
                raise StartupError(f"Both {earlier.path.name} and {path.name} hold {name}.")
    return tensors


def _in_memory(path: Path, name: str, tensor: Tensor) -> Stored:
    number_format = next((key for key, dtype in DTYPES.items() if dtype == tensor.dtype), str(tensor.dtype))
    flat = tensor.as_strided((tensor.numel(),), (1,))  # a lone element counts as contiguous whatever its stride
    return Stored(path, 0, name, tuple(tensor.shape), number_format, in_memory=flat.view(torch.uint8))


def _without_derived(tensors: dict[str, Stored]) -> dict[str, Stored]:
    return {name: stored for name, stored in tensors.items() if not name.endswith(DERIVED)}
