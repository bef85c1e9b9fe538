"""Streams a checkpoint into a declared model. Every weight must be filled, and every tensor used."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Protocol

import torch

from headrace.contract.errors import StartupError
from headrace.layers import Weight
from headrace.models.checkpoint import Checkpoint
from headrace.ops import Ops


class Weighted(Protocol):
    @property
    def ops(self) -> Ops: ...

    @property
    def weights(self) -> list[Weight]: ...


def load_weights(model: Weighted, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    """`advance` is told the bytes that are filled. All is checked before anything is read."""
    device, tensors = model.ops.device, checkpoint.tensors
    plain = {name: weight for weight in model.weights for name in weight.shapes if name not in weight.packings}
    packed = [(name, packing, weight) for weight in model.weights for name, packing in weight.packings.items()]
    wanted = plain.keys() | {name for _, packing, _ in packed for name in packing.tensors}
    if missing := wanted - tensors.keys():
        raise StartupError(f"The checkpoint lacks tensors that its config calls for: {_some(missing)}.")
    for name, weight in plain.items():
        if (shape := tensors[name].shape) != (expected := weight.shapes[name]):
            raise StartupError(f"{name} has the shape {list(shape)}, but the config calls for {list(expected)}.")
        if tensors[name].dtype.is_floating_point == weight.holds_ids or tensors[name].dtype.itemsize == 1:
            raise StartupError(f"{name} is stored as {tensors[name].number_format}, which its config does not explain.")
    # Older quantisers stored a bias of zeros for each matrix that had none.
    spare = {name.removesuffix("weight") + "bias" for name, _, _ in packed} & (tensors.keys() - wanted)
    wanted |= spare - {name for name, _, rows in checkpoint.read(spare) if rows.any()}
    if unused := {tensors[name].name for name in tensors.keys() - wanted}:
        raise StartupError(f"The checkpoint has tensors that its config has no place for: {_some(unused)}.")

    for name, first, rows in checkpoint.read(sorted(plain, key=lambda name: tensors[name][:2]), device.type == "cuda"):
        weight = plain[name]
        weight.write(name, first, rows)
        advance(len(rows) * weight.nbytes // weight.rows)

    packed.sort(key=lambda entry: tensors[entry[1].tensors[0]][:2])
    stream = checkpoint.read_whole([name for _, packing, _ in packed for name in packing.tensors], device)
    for name, packing, weight in packed:
        weight.write_packed(name, packing.unpack(dict(islice(stream, len(packing.tensors)))))
        advance(weight.shapes[name][0] * weight.nbytes // weight.rows)


def fill_randomly(model: Weighted, seed: int, advance: Callable[[int], None]) -> None:
    ops = model.ops
    generator = torch.Generator(ops.device).manual_seed(seed % 2**64)
    for weight in model.weights:
        for name in weight.shapes:
            weight.write(name, 0, weight.make_up(name, generator))
        advance(weight.nbytes)


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")
