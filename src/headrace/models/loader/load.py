"""Weight loading: streams a checkpoint into a declared model. Every weight must be loaded, and every tensor used."""

import zlib
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Protocol

import torch

from headrace.errors import StartupError
from headrace.layers import KVCacheLayer
from headrace.layers.weights import IdWeight, MatrixWeight, Weight
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.quantization.kv_cache import is_for_cache, read_cache_scales
from headrace.ops import Ops
from headrace.quoting import some


class Weighted(Protocol):
    @property
    def ops(self) -> Ops: ...

    @property
    def weights(self) -> list[Weight]: ...

    @property
    def kv_layers(self) -> Sequence[KVCacheLayer]: ...


def load_weights(model: Weighted, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    """`advance` reports progress, in bytes loaded."""
    WeightLoader(model, checkpoint).run(advance)


class WeightLoader:
    """One load or update. The constructor checks names, shapes and dtypes. Unless `whole`, weights may be left out."""

    def __init__(self, model: Weighted, checkpoint: Checkpoint, whole: bool = True) -> None:
        self._checkpoint = checkpoint
        self._device = model.ops.device
        tensors = checkpoint.tensors
        self._plain = {
            name: weight
            for weight in model.weights
            for name in weight.shapes
            if name not in weight.packed_weights and (whole or name in tensors)
        }
        self._packed = [
            (name, packed, weight)
            for weight in model.weights
            for name, packed in weight.packed_weights.items()
            if whole or any(each in tensors for each in packed.tensors)
        ]
        self._check()
        self._scales = read_cache_scales(checkpoint, (each.scales for each in model.kv_layers if each.scales), whole)
        self._plain = {name: weight for name, weight in self._plain.items() if name in weight.own_rows}
        self._packed = [entry for entry in self._packed if entry[0] in entry[2].own_rows]
        self._packed.sort(key=lambda entry: tensors[entry[1].tensors[0]][:2])

    def check_values(self) -> None:
        """Before an update of live weights: reads the few tensors whose values could make `run` fail halfway."""
        for name, weight in self._plain.items():
            if isinstance(weight, IdWeight):
                weight.check(name, next(self._checkpoint.read_whole([name], self._device))[1])
        for name, packed, weight in self._packed:
            may_reorder = any("g_idx" in each for each in packed.tensors)
            if may_reorder and isinstance(weight, MatrixWeight) and weight.scheme:
                parts = dict(self._checkpoint.read_whole(packed.tensors, self._device))
                weight.check_order(name, packed.unpack(parts))

    def run(self, advance: Callable[[int], None]) -> None:
        checkpoint, device = self._checkpoint, self._device
        for weight in {*self._plain.values(), *(weight for _, _, weight in self._packed)}:
            weight.num_loads += 1
        for target, key_scales, value_scales in self._scales:
            target.write(key_scales, value_scales)
        in_order = sorted(self._plain, key=lambda name: checkpoint.tensors[name][:2])
        shards = {name: weight.slice_to_load(name) for name, weight in self._plain.items()}
        for name, first, rows in checkpoint.read(in_order, device.type == "cuda", shards):
            weight = self._plain[name]
            weight.write(name, first, rows)
            advance(len(rows) * weight.nbytes // weight.rows)

        # 8-bit weights need no unpacking, so they are memory-mapped and a rank reads only its shard.
        mapped = {
            name for name, packed, weight in self._packed if packed.scheme.code.bits == 8 and weight.is_sharded(name)
        }
        streamed = [each for name, packed, _ in self._packed if name not in mapped for each in packed.tensors]
        stream = checkpoint.read_whole(streamed, device)
        for name, packed, weight in self._packed:
            parts = ((each, checkpoint.map(each)) for each in packed.tensors) if name in mapped else stream
            weight.write_packed(name, packed.unpack(dict(islice(parts, len(packed.tensors)))))
            advance(weight.shard_slice(name).height * weight.nbytes // weight.rows)

    def _check(self) -> None:
        tensors = self._checkpoint.tensors
        wanted = self._plain.keys() | {name for _, packed, _ in self._packed for name in packed.tensors}
        if missing := wanted - tensors.keys():
            raise StartupError(f"The checkpoint lacks tensors that its config calls for: {some(missing)}.")
        for name, weight in self._plain.items():
            stored, expected = tensors[name], weight.shapes[name]
            if stored.shape != expected:
                raise StartupError(
                    f"{name} has the shape {list(stored.shape)}, but the config calls for {list(expected)}."
                )
            if stored.dtype.is_floating_point == weight.holds_ids or stored.dtype.itemsize == 1:
                raise StartupError(f"{name} is stored as {stored.number_format}, which its config does not explain.")
        # Older quantisers stored a bias of zeros for each matrix that had none.
        spare = {name.removesuffix("weight") + "bias" for name, _, _ in self._packed} & (tensors.keys() - wanted)
        wanted |= spare - {name for name, _, rows in self._checkpoint.read(spare) if rows.any()}
        if unused := {tensors[name].name for name in tensors.keys() - wanted if not is_for_cache(name)}:
            raise StartupError(f"The checkpoint has tensors that its config has no place for: {some(unused)}.")


def fill_randomly(model: Weighted, seed: int, advance: Callable[[int], None]) -> None:
    """Dummy weights. A tensor is seeded by its name, so every parallel layout gets the same model."""
    generator = torch.Generator(model.ops.device)
    for weight in model.weights:
        for name in weight.own_rows:
            generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            weight.write(name, 0, weight.slice_to_load(name).of(weight.random_values(name, generator)))
        advance(weight.nbytes)
