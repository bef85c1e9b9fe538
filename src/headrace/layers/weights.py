"""Weights are declared first and filled later, so a model's size is known before any memory is taken."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from headrace.distributed import ALONE, Mesh
from headrace.errors import StartupError
from headrace.layers.lora import LoRABuffers, LoRASelection
from headrace.layers.quant_config import PackedWeight, QuantConfig
from headrace.layers.sharding import ShardSlice
from headrace.ops import Matrix, Ops, Quantized, QuantScheme, quantize

DUMMY_DEVIATION = 0.02


class Weight(ABC):
    """One or more of a checkpoint's tensors, joined along their first axis. Memory is taken at the first write."""

    holds_ids = False

    def __init__(self, ops: Ops, parts: dict[str, int], columns: tuple[int, ...]) -> None:
        self.ops = ops
        self.shapes = {name: (rows, *columns) for name, rows in parts.items()}
        self.packed_weights: dict[str, PackedWeight] = {}  # for the parts that are not stored as they are named
        self.fillings = 0  # by checkpoints: the first, and then each update
        self._columns: range | None = None
        self._hold({name: [range(rows)] for name, rows in parts.items()})

    def keep_rows(self, runs: Iterable[range]) -> None:
        """Leaves all others to other ranks. They count through the stored parts, and are in order."""
        names, firsts = list(self.shapes), list(accumulate((rows for rows, *_ in self.shapes.values()), initial=0))
        held: dict[str, list[range]] = {}
        for run in runs:
            for index in range(bisect_right(firsts, run.start) - 1, bisect_left(firsts, run.stop)):
                first, end = firsts[index : index + 2]
                held.setdefault(names[index], []).append(
                    range(max(run.start, first) - first, min(run.stop, end) - first)
                )
        self._hold(held)

    def cut(self, name: str) -> ShardSlice:
        """What this rank has of a part."""
        return ShardSlice(self.held[name], self._columns)

    def shares(self, name: str) -> bool:
        """Other ranks have the rest of that part."""
        return self.cut(name) != ([range(self.shapes[name][0])], None)

    def wanted(self, name: str) -> ShardSlice:
        """What `write` must be given of it."""
        return self.cut(name)

    def _hold(self, held: dict[str, list[range]]) -> None:
        self.held = held  # the rows of each part of which this rank has any
        *firsts, self.rows = accumulate((sum(map(len, runs)) for runs in held.values()), initial=0)
        self._first_rows = dict(zip(held, firsts, strict=True))

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def write(self, name: str, first: int, rows: Tensor) -> None:
        """Sets the rows of one part from `first` on, which counts only those that are held."""

    def write_packed(self, name: str, rows: Quantized) -> None:
        self.write(name, 0, self.wanted(name).of(rows.dequantize()))

    def make_up(self, name: str, generator: torch.Generator) -> Tensor:
        """Random values for one part."""
        shape = self.shapes[name]
        is_gain = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(shape, dtype=self.ops.weight_dtype, device=self.ops.device)
        return tensor.normal_(float(is_gain), DUMMY_DEVIATION, generator=generator)


class MatrixWeight(Weight):
    """The parts form `stacked` equal matrices, of which a token meets `used`."""

    def __init__(
        self, scope: Scope, parts: dict[str, int], inputs: int, stacked: int = 1, used: int | None = None
    ) -> None:
        super().__init__(scope.ops, parts, (inputs,))
        self.inputs = inputs
        self.stacked = stacked
        self.is_stack = stacked > 1  # though a rank may keep only one of its matrices
        self.used = used or stacked
        self.order: Tensor | None = None  # in which its columns take the inputs, if not their own
        found = {name: scope.quant_config.find(name, rows, inputs) for name, rows in parts.items()}
        self.packed_weights = {name: packed_weight for name, packed_weight in found.items() if packed_weight}
        schemes = {each.scheme if each else scope.quant_config.load_time_scheme(inputs) for each in found.values()}
        # One product has one encoding and one order of inputs, so parts that differ are all kept plain.
        alike = len(schemes) == 1 and not (stacked > 1 and any(each.reorders for each in self.packed_weights.values()))
        self.scheme: QuantScheme | None = schemes.pop() if alike and scope.encodes else None
        self.dtype = scope.dtype_of(parts, self.ops.weight_dtype)
        self.expanded = bool(self.packed_weights) and scope.encodes and not alike
        self._whole_scheme = self.scheme  # of rows as they are stored
        self._written = False
        self.adaptable = False  # the block that multiplies by it would apply `factors`
        self.factors: LoRABuffers | None = None

    def keep_stack(self, runs: Iterable[range], stacked: int) -> None:
        self.keep_rows(runs)
        self.stacked, self.used = stacked, min(self.used, stacked)

    def keep_columns(self, run: range) -> None:
        """A group that the cut runs through becomes several, with one scale. If that cannot be, it is kept plain."""
        if len(run) == self.inputs:
            return
        if scheme := self.scheme:
            group = len(run) if scheme.group >= self.inputs else math.gcd(scheme.group, len(run))
            splits_bytes = scheme.code.bits == 4 and group % 2 and group < len(run)
            self.expanded = bool(splits_bytes) or any(each.reorders for each in self.packed_weights.values())
            self.scheme = None if self.expanded else scheme._replace(group=group)
        self._columns, self.inputs = run, len(run)

    def wanted(self, name: str) -> ShardSlice:
        """Whole rows are quantised, so that their codes do not depend on the layout."""
        return ShardSlice(self.held[name]) if self._whole_scheme else self.cut(name)

    @property
    def outputs(self) -> int:
        return self.rows // self.stacked

    @cached_property
    def value(self) -> Matrix:
        return self.ops.new_matrix(self.outputs, self.inputs, self.stacked, self.scheme, self.dtype)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """Those that hold it."""
        return (self.value,)

    @property
    def nbytes(self) -> int:
        if self.scheme:
            return self.rows * self.scheme.row_bytes(self.inputs, self.dtype)
        return self.rows * self.inputs * self.dtype.itemsize

    def write(self, name: str, first: int, rows: Tensor) -> None:
        first += self._first_rows[name]
        for piece in rows.tensor_split(list(range(self.outputs - first % self.outputs, len(rows), self.outputs))):
            scheme = self._whole_scheme
            own = self._narrow(quantize(piece.to(self.ops.device), scheme)) if scheme else piece.contiguous()
            self.ops.write_matrix(self.value, first, own)
            first += len(piece)

    def write_packed(self, name: str, rows: Quantized) -> None:
        if self._whole_scheme is None:
            super().write_packed(name, rows)
            return
        if self.scheme:
            if not self._written and not self.is_stack:
                self.order = rows.order
            self._written = True
            self.check_order(name, rows)
        first = self._first_rows[name]
        for run in self.held[name]:
            self.ops.write_matrix(self.value, first, self._narrow(rows.rows(run.start, run.stop)))
            first += len(run)

    def _narrow(self, rows: Quantized) -> Quantized | Tensor:
        if (run := self._columns) is None:
            return rows
        return (
            rows.columns(run, self.scheme.group)
            if self.scheme
            else rows.dequantize()[:, run.start : run.stop].contiguous()
        )

    def check_order(self, name: str, rows: Quantized) -> None:
        if not _same(rows.order, self.order):
            others = (
                "its config does not declare"
                if self.is_stack
                else "differs from that of the matrices that it is fused with, or that it replaces"
            )
            raise StartupError(f"{name} has an order of inputs (act-order) that {others}, which is not supported.")


class VectorWeight(Weight):
    """Or a small table of `columns`, which no product takes."""

    def __init__(
        self, scope: Scope, parts: dict[str, int], dtype: torch.dtype | None = None, columns: tuple[int, ...] = ()
    ) -> None:
        super().__init__(scope.ops, parts, columns)
        self._dtype = dtype or scope.dtype_of(parts, scope.ops.activation_dtype)
        self._row_shape = columns

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.rows, *self._row_shape

    @cached_property
    def value(self) -> Tensor:
        return torch.empty(self._shape, dtype=self._dtype, device=self.ops.device)

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def write(self, name: str, first: int, rows: Tensor) -> None:
        self.value[self._first_rows[name] + first :][: len(rows)].copy_(rows)


class IdWeight(VectorWeight):
    """A table of numbers below `count`."""

    holds_ids = True

    def __init__(self, scope: Scope, name: str, rows: int, columns: int, count: int) -> None:
        super().__init__(scope, scope.named({name: rows}), torch.int32, (columns,))
        self._count = count

    def check(self, name: str, rows: Tensor) -> None:
        if rows.min() < 0 or rows.max() >= self._count:
            raise StartupError(f"{name} has ids from {rows.min()} to {rows.max()}, but there are only {self._count}.")

    def write(self, name: str, first: int, rows: Tensor) -> None:
        self.check(name, rows)
        super().write(name, first, rows)

    def make_up(self, name: str, generator: torch.Generator) -> Tensor:
        return torch.randint(self._count, self.shapes[name], generator=generator, device=self.ops.device)


Declared = TypeVar("Declared", bound=Weight)


@dataclass(frozen=True)
class Scope:
    """A prefix of tensor names. `scope / "mlp"` is a longer one, and all of them declare into the same list."""

    ops: Ops
    quant_config: QuantConfig = field(default_factory=QuantConfig)
    prefix: str = ""
    encodes: bool = True
    declared: list[Weight] = field(default_factory=list)
    adapts: bool = True
    selection: LoRASelection = field(default_factory=LoRASelection)
    mesh: Mesh = ALONE  # that the model will be divided over
    keeps_float32: bool = False

    def __truediv__(self, name: str | int) -> Scope:
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def plain(self) -> Scope:
        """Its matrices are not quantised at load, and are dequantised if they are stored so."""
        return replace(self, encodes=False)

    @property
    def unrounded(self) -> Scope:
        """It is `plain`, and what is stored in float32 stays so. For small weights, as transformers keeps them."""
        return replace(self, encodes=False, keeps_float32=True)

    @property
    def fixed(self) -> Scope:
        """Its products take no adapters, since their rows are not the tokens that `selection` describes."""
        return replace(self, adapts=False)

    def matrix(self, parts: dict[str, int], inputs: int, stacked: int = 1, used: int | None = None) -> MatrixWeight:
        return self.declare(MatrixWeight(self, self.named(parts), inputs, stacked, used))

    def vector(self, parts: dict[str, int], dtype: torch.dtype | None = None) -> VectorWeight:
        return self.declare(VectorWeight(self, self.named(parts), dtype))

    def table(self, name: str, rows: int, columns: int) -> VectorWeight:
        return self.declare(VectorWeight(self, self.named({name: rows}), torch.float32, (columns,)))

    def declare(self, weight: Declared) -> Declared:
        self.declared.append(weight)
        return weight

    def dtype_of(self, names: Iterable[str], usual: torch.dtype) -> torch.dtype:
        return torch.float32 if self.keeps_float32 and not self.quant_config.float32.isdisjoint(names) else usual

    def named(self, parts: dict[str, int]) -> dict[str, int]:
        return {self.prefix + name: rows for name, rows in parts.items()}


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
