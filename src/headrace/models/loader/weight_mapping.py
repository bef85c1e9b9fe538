"""Weight mapping: renames, splits and transposes checkpoint tensors into one matrix per projection and expert."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from headrace.errors import StartupError
from headrace.models.config import DecoderConfig
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.tensor_index import Stored

STACKED = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj(?:_(\w+))?")


def rename(checkpoint: Checkpoint, changes: Mapping[str, str]) -> None:
    """Each key is a regular expression. They apply one after the other."""
    renamed = {}
    for name, stored in checkpoint.tensors.items():
        for pattern, replacement in changes.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = stored
    checkpoint.tensors = renamed


def drop(checkpoint: Checkpoint, pattern: str) -> None:
    checkpoint.tensors = {name: stored for name, stored in checkpoint.tensors.items() if not re.match(pattern, name)}


def drop_draft_layers(checkpoint: Checkpoint, config: DecoderConfig) -> None:
    """Drops the MTP layers, which the target model does not use."""
    extra = range(config.num_hidden_layers, config.num_hidden_layers + (config.num_nextn_predict_layers or 0))
    drop(checkpoint, "|".join([r"model\.mtp", *(rf"model\.layers\.{index}\." for index in extra)]))


def unstack_experts(checkpoint: Checkpoint, transposed: bool = False, interleaved: bool = False) -> None:
    """`experts.gate_up_proj[_kind]` becomes `experts.N.gate_proj.kind` and `experts.N.up_proj.kind`, and so on.

    With no kind it is a weight, and may be stored `transposed`. If `interleaved`, gate and up rows alternate.
    """
    for name in list(checkpoint.tensors):
        if not (match := STACKED.fullmatch(name)):
            continue
        stem, projection, kind = match.groups()
        stack = checkpoint.tensors.pop(name)
        if len(stack.shape) < (2 if kind else 3):
            raise StartupError(f"{stack.name} has the shape {list(stack.shape)}, which is not a stack of experts.")
        for index, expert in enumerate(split(stack, stack.shape[0], stack.shape[1:])):
            if transposed and not kind:
                expert = transpose(expert)
            parts = _halves(expert, interleaved) if projection == "gate_up" else {projection: expert}
            for part, stored in parts.items():
                checkpoint.tensors[f"{stem}.{index}.{part}_proj.{kind or 'weight'}"] = stored


def join_slices(checkpoint: Checkpoint, by_columns: str) -> None:
    """Undoes a split for tensor parallelism. Tensors whose names have no match for `by_columns` were split by rows."""
    found: dict[str, dict[str, Stored]] = {}
    for key in sorted(checkpoint.tensors):
        name, _, rank = key.partition("@")
        if rank:
            found.setdefault(name, {})[rank] = checkpoint.tensors.pop(key)
    ranks = {rank for slices in found.values() for rank in slices}
    for name, slices in found.items():
        if missing := ranks - slices.keys():
            raise StartupError(f"No file that ends in -TP-{min(missing)}.safetensors has its slice of {name}.")
        first, *_ = parts = tuple(slices.values())
        if len({(part.shape, part.number_format) for part in parts}) > 1 or len(first.shape) != 2:
            raise StartupError(f"The slices of {name} are not matrices of one shape and format.")
        rows, columns = first.shape
        shape = (rows, columns * len(parts)) if re.search(by_columns, name) else (rows * len(parts), columns)
        checkpoint.tensors[name] = first._replace(shape=shape, slices=parts)


def split(stored: Stored, count: int, shape: tuple[int, ...]) -> list[Stored]:
    """Splits a tensor into `count` consecutive tensors of `shape`."""
    if stored.view or stored.slices or count * math.prod(shape) != math.prod(stored.shape):
        raise StartupError(f"{stored.name} has the shape {list(stored.shape)}, not that of {count} x {list(shape)}.")
    size = math.prod(shape) * stored.dtype.itemsize
    return [stored._replace(offset=stored.offset + index * size, shape=shape) for index in range(count)]


def transpose(stored: Stored) -> Stored:
    return _transformed(stored, stored.shape[::-1], Tensor.t)


def _halves(stored: Stored, interleaved: bool) -> dict[str, Stored]:
    shape = (stored.shape[0] // 2, *stored.shape[1:])
    if interleaved or stored.view:
        picks = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(shape[0]), slice(shape[0], None))
        gate, up = (_transformed(stored, shape, partial(_pick, rows)) for rows in picks)
    else:
        gate, up = split(stored, 2, shape)
    return {"gate": gate, "up": up}


def _pick(rows: slice, tensor: Tensor) -> Tensor:
    return tensor[rows]


def _transformed(stored: Stored, shape: tuple[int, ...], step: Callable[[Tensor], Tensor]) -> Stored:
    raw_shape, steps = stored.view or (stored.shape, ())
    return stored._replace(shape=shape, view=(raw_shape, (*steps, step)))
