"""Streams a checkpoint into a declared model. Every weight must be filled, and every tensor used."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.contract.checkpoint import read_shard_index
from headrace.contract.errors import StartupError
from headrace.models.decoder import LanguageModel

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store this, though it follows from the config
FLOAT_FORMATS = ("F16", "BF16", "F32", "F64")
DUMMY_DEVIATION = 0.02


class Checkpoint:
    """The tensors of a folder. If it has an index, that alone says which count, and in which file."""

    def __init__(self, folder: Path) -> None:
        index = read_shard_index(folder)
        if index is None:
            if not (folder / "model.safetensors").is_file():
                raise StartupError(
                    f"{folder} has neither model.safetensors nor model.safetensors.index.json, and other formats are "
                    "not supported. To run on random weights, pass --load-format dummy."
                )
            shard = _open(folder / "model.safetensors")
            self._sources = {name: (shard, name) for name in shard.keys()}  # noqa: SIM118
        else:
            shards = {file: _open(folder / file) for file in sorted(set(index.values()))}
            contents = {file: set(shard.keys()) for file, shard in shards.items()}
            for name, file in index.items():
                if name not in contents[file]:
                    raise StartupError(f"The index says that {file} holds {name}, but it does not.")
            self._sources = {name: (shards[file], name) for name, file in index.items()}

    @property
    def names(self) -> set[str]:
        return {name for name in self._sources if not name.endswith(DERIVED)}

    def describe(self, name: str) -> tuple[tuple[int, ...], str]:
        shard, stored_as = self._sources[name]
        header = shard.get_slice(stored_as)
        return tuple(header.get_shape()), header.get_dtype()

    def read(self, name: str) -> Tensor:
        shard, stored_as = self._sources[name]
        tensor: Tensor = shard.get_tensor(stored_as)
        return tensor

    def tie_head(self) -> bool:
        """Makes head and embedding one tensor, unless both are stored and differ: transformers then keeps both."""
        if HEAD in self._sources:
            if EMBEDDING in self._sources and not torch.equal(self.read(HEAD), self.read(EMBEDDING)):
                return False
            self._sources.setdefault(EMBEDDING, self._sources.pop(HEAD))
        return True


def load_weights(model: LanguageModel, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    """`advance` is told the bytes of each weight that is filled. All is checked before anything is read."""
    shapes = {name: shape for weight in model.weights for name, shape in weight.shapes.items()}
    if missing := shapes.keys() - checkpoint.names:
        raise StartupError(f"The checkpoint lacks tensors that its config calls for: {_some(missing)}.")
    if unused := checkpoint.names - shapes.keys():
        raise StartupError(f"The checkpoint has tensors that its config has no place for: {_some(unused)}.")
    for name, expected in shapes.items():
        shape, number_format = checkpoint.describe(name)
        if shape != expected:
            raise StartupError(f"{name} has the shape {list(shape)}, but the config calls for {list(expected)}.")
        if number_format not in FLOAT_FORMATS:
            raise StartupError(f"{name} is stored as {number_format}, and quantised weights are not supported.")

    for weight in model.weights:
        for name in weight.shapes:
            weight.write(name, checkpoint.read(name))
        advance(weight.nbytes)


def fill_randomly(model: LanguageModel, seed: int, advance: Callable[[int], None]) -> None:
    ops = model.head.ops
    generator = torch.Generator(ops.device).manual_seed(seed % 2**64)
    for weight in model.weights:
        for name, shape in weight.shapes.items():
            is_gain = len(shape) == 1 and name.endswith(".weight")
            tensor = torch.empty(shape, dtype=ops.weight_dtype, device=ops.device)
            weight.write(name, tensor.normal_(float(is_gain), DUMMY_DEVIATION, generator=generator))
        advance(weight.nbytes)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise StartupError(f"The index names the shard {path.name}, but {path.parent} does not have it.")
    try:
        # Reading, where mapping would keep the whole file resident beside the weights.
        return safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or incomplete: {error}") from None


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")
