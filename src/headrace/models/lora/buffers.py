"""A model's LoRA buffers: gives each targeted GEMM its LoRA slots, and packs adapters to fit them."""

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
    """An adapter on the host, in the buffers' layout and ready to be copied to a LoRA slot."""


class LoRACapacity(NamedTuple):
    num_slots: int  # LoRA slots: adapters on the device at once
    rank: int
    modules: Collection[str]  # as --lora-target-modules names them
    weights: Collection[str]  # without `modules`: weights like these; with neither, all but the experts'


class BufferRegion(NamedTuple):
    """Where one weight's A and B go in the LoRA buffers of its GEMM."""

    buffers: LoRABuffers
    matrix: int  # the index in a stack of experts
    first_rank: int
    first_output: int
    shard: ShardSlice


class ModelLoRABuffers:
    """Must be created before any CUDA graph is captured. Memory is taken only by `LoRABuffers.allocate`."""

    def __init__(self, model: Model, capacity: LoRACapacity) -> None:
        self._model = model
        self.capacity = capacity
        self._kinds = set(map(_kind, capacity.weights))
        self._shapes: dict[str, list[int]] = {}  # of the weights that have buffers, on any rank
        self._regions: dict[str, BufferRegion] = {}
        self.layers: list[LoRABuffers] = []

        embedding = model.decoder.embedding
        [(table, (vocab, hidden))] = embedding.weight.shapes.items()
        gemms = [(each, list(each.shapes)) for each in adaptable_matrices(model)]
        gemms += [(model.head.weight, [HEAD])] if isinstance(model, LanguageModel) else []
        self._adaptable = {table, *(name for _, names in gemms for name in names)}
        self._check_modules()
        for weight, names in gemms:
            if any(self._is_targeted(name, by_default=not weight.is_stack and name != HEAD) for name in names):
                self._add_buffers(weight, dict(zip(names, weight.shapes, strict=True)))
        if self._is_targeted(table, by_default=False):
            self._shapes[table] = [hidden, vocab]
            if embedding.weight.rows:
                shape = (1, hidden, vocab)
                embedding.lookup_lora_buffers = EmbeddingLoRABuffers(
                    model.ops, model.selection, capacity.num_slots, shape, capacity.rank
                )
                self._add(embedding.lookup_lora_buffers, {table: ShardSlice([range(hidden)])})

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.layers)

    @property
    def has_original_embeddings(self) -> bool:
        """Whether no weight update has written the embedding or the LM head."""
        return all(each.num_loads <= 1 for each in self._model.weights if each.shapes.keys() & {EMBEDDING, HEAD})

    def pack(self, pairs: Mapping[str, Pair]) -> PackedLoRA:
        """Packs an adapter on the host. Safe to call from any thread."""
        for name, pair in pairs.items():
            self._check_pair(name, pair)
        parts = {name: self._regions[name] for name in pairs if name in self._regions}
        packed = PackedLoRA({buffers: buffers.zeros() for buffers in {part.buffers for part in parts.values()}})
        for name, (buffers, matrix, first_rank, first_output, shard) in parts.items():
            (down, up), (own_down, own_up, source) = packed[buffers], pairs[name]
            ranks = slice(first_rank, first_rank + len(own_down))
            targets = down[matrix, ranks], up[matrix, first_output : first_output + shard.height, ranks]
            for target, own in zip(targets, (shard.columns_of(own_down), shard.rows_of(own_up)), strict=True):
                if not target.copy_(own).isfinite().all():
                    raise StartupError(f"Its LoRA weights for {source} are not finite in {target.dtype}.")
        return packed

    def write(self, lora_slot: int, adapter: PackedLoRA) -> None:
        for buffers in self.layers:
            buffers.write(lora_slot, adapter.get(buffers))

    def _check_pair(self, name: str, pair: Pair) -> None:
        if name not in self._adaptable:
            known = any(name in weight.shapes for weight in self._model.weights)
            reason = "cannot take an adapter" if known else "this model does not have"
            raise StartupError(f"It targets {pair.source}, which {reason}.")
        if (expected := self._shapes.get(name)) is None:
            raise StartupError(f"It targets {pair.source}, so --lora-target-modules must include {_module(name)}.")
        rank, max_rank = len(pair.down), self.capacity.rank
        if rank > max_rank:
            raise StartupError(f"It has the rank {rank} for {pair.source}, but --max-lora-rank is {max_rank}.")
        if (shape := [len(pair.up), pair.down.shape[1]]) != expected:
            raise StartupError(
                f"Its LoRA weights for {pair.source} fit a matrix of {shape}, but the model's is {expected}."
            )

    def _add_buffers(self, weight: MatrixWeight, parts: dict[str, str]) -> None:
        """`parts` maps the names that adapters use to the weight's own parts."""
        self._shapes |= {name: list(weight.shapes[part]) for name, part in parts.items()}
        if shards := {name: weight.shard_slice(part) for name, part in parts.items() if part in weight.own_rows}:
            shape = (weight.stacked, weight.outputs, weight.inputs)
            rank = len(shards) // weight.stacked * self.capacity.rank
            weight.lora_buffers = LoRABuffers(
                self._model.ops, self._model.selection, self.capacity.num_slots, shape, rank
            )
            self._add(weight.lora_buffers, shards)

    def _add(self, buffers: LoRABuffers, shards: dict[str, ShardSlice]) -> None:
        self.layers.append(buffers)
        firsts = list(accumulate((shard.height for shard in shards.values()), initial=0))
        for number, (name, shard) in enumerate(shards.items()):
            matrix, index = divmod(number, len(shards) // buffers.stacked)
            self._regions[name] = BufferRegion(buffers, matrix, index * self.capacity.rank, firsts[index], shard)

    def _is_targeted(self, name: str, by_default: bool) -> bool:
        if modules := self.capacity.modules:
            return ALL in modules or any(each in modules for each in _aliases(_module(name)))
        return _kind(name) in self._kinds if self._kinds else by_default

    def _check_modules(self) -> None:
        present = set(map(_module, self._adaptable))
        if unknown := set(self.capacity.modules) - {ALL, *(each for module in present for each in _aliases(module))}:
            raise StartupError(
                f"--lora-target-modules names {min(unknown)}, but this model has only {', '.join(sorted(present))}."
            )


def adaptable_matrices(model: Model) -> list[MatrixWeight]:
    return [each for each in model.layer_matrices if each.adaptable]


def _module(name: str) -> str:
    return name.split(".")[-2]


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _aliases(module: str) -> Iterator[str]:
    """A module's name and its aliases: fused projections can be targeted by their own name or their parts'."""
    yield module
    yield from FUSED.get(module, ())
    yield from (fused for fused, parts in FUSED.items() if module in parts)
