"""Gives a model's products room for adapters, and lays each adapter out to fit that room."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from headrace.errors import StartupError
from headrace.layers import MatrixWeight
from headrace.layers.lora import EmbeddingLoRABuffers, LoRABuffers
from headrace.layers.sharding import ShardSlice
from headrace.models.loader.checkpoint import EMBEDDING, HEAD
from headrace.models.lora.peft import Pair
from headrace.models.model import LanguageModel, Model

ALL = "all"
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class PackedLoRA(dict[LoRABuffers, tuple[Tensor, Tensor]]):
    """An adapter on the host, ready to be copied."""


class LoRACapacity(NamedTuple):
    places: int  # adapters on the device at once
    rank: int
    modules: Collection[str]  # as --lora-target-modules names them
    weights: Collection[str]  # or else, those like these; with neither, all projections but the experts'


class Part(NamedTuple):
    """Where one weight's pair lies in the factors of its product."""

    factors: LoRABuffers
    matrix: int  # of a stack
    first_rank: int
    first_output: int
    cut: ShardSlice


class ModelLoRABuffers:
    """It must be made before the model's first pass is recorded. It takes memory only in `allocate`."""

    def __init__(self, model: Model, room: LoRACapacity) -> None:
        self._model = model
        self.room = room
        self._kinds = set(map(_kind, room.weights))
        self._shapes: dict[str, list[int]] = {}  # of the weights that have room, on whichever rank
        self._parts: dict[str, Part] = {}
        self.factors: list[LoRABuffers] = []

        embedding = model.decoder.embedding
        [(table, (vocab, hidden))] = embedding.weight.shapes.items()
        products = [(each, list(each.shapes)) for each in adaptable_matrices(model)]
        products += [(model.head.weight, [HEAD])] if isinstance(model, LanguageModel) else []
        self._adaptable = {table, *(name for _, names in products for name in names)}
        self._check_modules()
        for weight, names in products:
            if any(self._wants(name, by_default=not weight.is_stack and name != HEAD) for name in names):
                self._make_room(weight, dict(zip(names, weight.shapes, strict=True)))
        if self._wants(table, by_default=False):
            self._shapes[table] = [hidden, vocab]
            if embedding.weight.rows:
                shape = (1, hidden, vocab)
                embedding.lookup_factors = EmbeddingLoRABuffers(
                    model.ops, model.selection, room.places, shape, room.rank
                )
                self._add(embedding.lookup_factors, {table: ShardSlice([range(hidden)])})

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.factors)

    @property
    def has_first_tables(self) -> bool:
        """No update has written the embedding or the head."""
        return all(each.fillings <= 1 for each in self._model.weights if each.shapes.keys() & {EMBEDDING, HEAD})

    def lay_out(self, pairs: Mapping[str, Pair]) -> PackedLoRA:
        """Safe to call from any thread."""
        for name, pair in pairs.items():
            self._check_pair(name, pair)
        parts = {name: self._parts[name] for name in pairs if name in self._parts}
        laid = PackedLoRA({factors: factors.blank() for factors in {part.factors for part in parts.values()}})
        for name, (factors, matrix, first_rank, first_output, cut) in parts.items():
            (down, up), (own_down, own_up, source) = laid[factors], pairs[name]
            ranks = slice(first_rank, first_rank + len(own_down))
            targets = down[matrix, ranks], up[matrix, first_output : first_output + cut.height, ranks]
            for target, own in zip(targets, (cut.columns_of(own_down), cut.rows_of(own_up)), strict=True):
                if not target.copy_(own).isfinite().all():
                    raise StartupError(f"Its factors for {source} are not finite in {target.dtype}.")
        return laid

    def write(self, place: int, adapter: PackedLoRA) -> None:
        for factors in self.factors:
            factors.write(place, adapter.get(factors))

    def _check_pair(self, name: str, pair: Pair) -> None:
        if name not in self._adaptable:
            known = any(name in weight.shapes for weight in self._model.weights)
            reason = "cannot take an adapter" if known else "this model does not have"
            raise StartupError(f"It corrects {pair.source}, which {reason}.")
        if (expected := self._shapes.get(name)) is None:
            raise StartupError(f"It corrects {pair.source}, so --lora-target-modules must include {_module(name)}.")
        if (rank := len(pair.down)) > self.room.rank:
            raise StartupError(f"It has the rank {rank} for {pair.source}, but --max-lora-rank is {self.room.rank}.")
        if (shape := [len(pair.up), pair.down.shape[1]]) != expected:
            raise StartupError(f"Its factors for {pair.source} fit a matrix of {shape}, but the model's is {expected}.")

    def _make_room(self, weight: MatrixWeight, parts: dict[str, str]) -> None:
        """`parts` are the weight's, by the names that adapters know them under."""
        self._shapes |= {name: list(weight.shapes[part]) for name, part in parts.items()}
        if cuts := {name: weight.cut(part) for name, part in parts.items() if part in weight.held}:
            shape, rank = (weight.stacked, weight.outputs, weight.inputs), len(cuts) // weight.stacked * self.room.rank
            weight.factors = LoRABuffers(self._model.ops, self._model.selection, self.room.places, shape, rank)
            self._add(weight.factors, cuts)

    def _add(self, factors: LoRABuffers, cuts: dict[str, ShardSlice]) -> None:
        self.factors.append(factors)
        firsts = list(accumulate((cut.height for cut in cuts.values()), initial=0))
        for number, (name, cut) in enumerate(cuts.items()):
            matrix, index = divmod(number, len(cuts) // factors.stacked)
            self._parts[name] = Part(factors, matrix, index * self.room.rank, firsts[index], cut)

    def _wants(self, name: str, by_default: bool) -> bool:
        if modules := self.room.modules:
            return ALL in modules or any(each in modules for each in _spellings(_module(name)))
        return _kind(name) in self._kinds if self._kinds else by_default

    def _check_modules(self) -> None:
        present = set(map(_module, self._adaptable))
        if unknown := set(self.room.modules) - {ALL, *(each for module in present for each in _spellings(module))}:
            raise StartupError(
                f"--lora-target-modules names {min(unknown)}, but this model has only {', '.join(sorted(present))}."
            )


def adaptable_matrices(model: Model) -> list[MatrixWeight]:
    return [each for each in model.layer_matrices if each.adaptable]


def _module(name: str) -> str:
    return name.split(".")[-2]


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _spellings(module: str) -> Iterator[str]:
    """Fused projections go by either name, whichever a family stores."""
    yield module
    yield from FUSED.get(module, ())
    yield from (fused for fused, parts in FUSED.items() if module in parts)
