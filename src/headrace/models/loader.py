"""Streams a checkpoint into a declared model. Every weight must be filled, and every tensor used."""

from collections.abc import Callable, Iterable

import torch

from headrace.contract.errors import StartupError
from headrace.models.checkpoint import Checkpoint
from headrace.models.decoder import LanguageModel

DUMMY_DEVIATION = 0.02


def load_weights(model: LanguageModel, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    """`advance` is told the bytes that are filled. All is checked before anything is read."""
    owners = {name: weight for weight in model.weights for name in weight.shapes}
    if missing := owners.keys() - checkpoint.tensors.keys():
        raise StartupError(f"The checkpoint lacks tensors that its config calls for: {_some(missing)}.")
    if unused := checkpoint.tensors.keys() - owners.keys():
        raise StartupError(f"The checkpoint has tensors that its config has no place for: {_some(unused)}.")
    for name, weight in owners.items():
        if (shape := checkpoint.tensors[name].shape) != (expected := weight.shapes[name]):
            raise StartupError(f"{name} has the shape {list(shape)}, but the config calls for {list(expected)}.")

    in_file_order = sorted(owners, key=checkpoint.tensors.__getitem__)
    for name, first, rows in checkpoint.read(in_file_order, pinned=model.head.ops.device.type == "cuda"):
        weight = owners[name]
        weight.write(name, first, rows)
        advance(len(rows) * weight.nbytes // weight.rows)


def fill_randomly(model: LanguageModel, seed: int, advance: Callable[[int], None]) -> None:
    ops = model.head.ops
    generator = torch.Generator(ops.device).manual_seed(seed % 2**64)
    for weight in model.weights:
        for name, shape in weight.shapes.items():
            is_gain = len(shape) == 1 and name.endswith(".weight")
            tensor = torch.empty(shape, dtype=ops.weight_dtype, device=ops.device)
            weight.write(name, 0, tensor.normal_(float(is_gain), DUMMY_DEVIATION, generator=generator))
        advance(weight.nbytes)


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")
