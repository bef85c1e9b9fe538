"""Weight declarations. Weights are declared first and loaded later, so a model's size is known before allocation."""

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
    """One or more checkpoint tensors (its parts), concatenated along the first axis. It is allocated on first write."""

    holds_ids = False

    def __init__(self, ops: Ops, parts: dict[str, int], columns: tuple[int, ...]) -> None:
        self.ops = ops
        self.shapes = {name: (rows, *columns) for name, rows in parts.items()}
        self.packed_weights: dict[str, PackedWeight] = {}  # the parts that the checkpoint stores quantised
        self.num_loads = 0  # the initial load, plus one for each weight update
        self._columns: range | None = None
        self._hold({name: [range(rows)] for name, rows in parts.items()})

    def keep_rows(self, runs: Iterable[range]) -> None:
        """Keeps only these rows on this rank. `runs` index the concatenated parts, and are in ascending order."""
        names, firsts = list(self.shapes), list(accumulate((rows for rows, *_ in self.shapes.values()), initial=0))
        own_rows: dict[str, list[range]] = {}
        for run in runs:
            for index in range(bisect_right(firsts, run.start) - 1, bisect_left(firsts, run.stop)):
                first, end = firsts[index : index + 2]
                own_rows.setdefault(names[index], []).append(
                    range(max(run.start, first) - first, min(run.stop, end) - first)
                )
        self._hold(own_rows)

    def shard_slice(self, name: str) -> ShardSlice:
        """This rank's slice of a part."""
        return ShardSlice(self.own_rows[name], self._columns)

    def is_sharded(self, name: str) -> bool:
        """Whether other ranks hold the rest of that part."""
        return self.shard_slice(name) != ([range(self.shapes[name][0])], None)

    def slice_to_load(self, name: str) -> ShardSlice:
        """The slice of a part that `write` must be given."""
        return self.shard_slice(name)

    def _hold(self, own_rows: dict[str, list[range]]) -> None:
        self.own_rows = own_rows  # this rank's rows of each part; parts with none are absent
        *firsts, self.rows = accumulate((sum(map(len, runs)) for runs in own_rows.values()), initial=0)
        self._first_rows = dict(zip(own_rows, firsts, strict=True))

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def write(self, name: str, first: int, rows: Tensor) -> None:
        """Writes rows of one part, starting at `first`, which counts only the rows that this rank holds."""

    def write_packed(self, name: str, rows: Quantized) -> None:
        self.write(name, 0, self.slice_to_load(name).of(rows.dequantize()))

    def random_values(self, name: str, generator: torch.Generator) -> Tensor:
        """Random values for one part, for --load-format dummy."""
        shape = self.shapes[name]
        is_gain = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(shape, dtype=self.ops.weight_dtype, device=self.ops.device)
        return tensor.normal_(float(is_gain), DUMMY_DEVIATION, generator=generator)


class MatrixWeight(Weight):
    """A GEMM's weight. The parts form `stacked` matrices of one shape (such as experts), and a token uses `used`."""

    def __init__(
        self, scope: Scope, parts: dict[str, int], inputs: int, stacked: int = 1, used: int | None = None
    ) -> None:
        super().__init__(scope.ops, parts, (inputs,))
        self.inputs = inputs
        self.stacked = stacked
        self.is_stack = stacked > 1  # stays true if a rank keeps only one of the matrices
        self.used = used or stacked
        self.order: Tensor | None = None  # the permutation of the inputs (act-order), if any
        found = {name: scope.quant_config.find(name, rows, inputs) for name, rows in parts.items()}
        self.packed_weights = {name: packed_weight for name, packed_weight in found.items() if packed_weight}
        schemes = {each.scheme if each else scope.quant_config.load_time_scheme(inputs) for each in found.values()}
        # One GEMM has one quantisation scheme and one input order, so parts that differ are all dequantised.
        alike = len(schemes) == 1 and not (stacked > 1 and any(each.reorders for each in self.packed_weights.values()))
        self.scheme: QuantScheme | None = schemes.pop() if alike and scope.quantizes else None
        self.dtype = scope.dtype_of(parts, self.ops.weight_dtype)
        self.expanded = bool(self.packed_weights) and scope.quantizes and not alike
        self._whole_scheme = self.scheme  # the scheme before sharding
        self._written = False
        self.adaptable = False  # the layer that owns it applies `lora_buffers`, so it can take LoRA
        self.lora_buffers: LoRABuffers | None = None

    def keep_stack(self, runs: Iterable[range], stacked: int) -> None:
        self.keep_rows(runs)
        self.stacked, self.used = stacked, min(self.used, stacked)

    def keep_columns(self, run: range) -> None:
        """Keeps those inputs. A quantisation group that the shard boundary cuts is split into groups with one scale.

        Where that is impossible, the matrix is dequantised.
        """
        if len(run) == self.inputs:
            return
        if scheme := self.scheme:
            group = len(run) if scheme.group >= self.inputs else math.gcd(scheme.group, len(run))
            splits_bytes = scheme.code.bits == 4 and group % 2 and group < len(run)
            self.expanded = bool(splits_bytes) or any(each.reorders for each in self.packed_weights.values())
            self.scheme = None if self.expanded else scheme._replace(group=group)
        self._columns, self.inputs = run, len(run)

    def slice_to_load(self, name: str) -> ShardSlice:
        """Whole rows are quantised, so that the result does not depend on the sharding."""
        return ShardSlice(self.own_rows[name]) if self._whole_scheme else self.shard_slice(name)

    @property
    def outputs(self) -> int:
        return self.rows // self.stacked

    @cached_property
    def value(self) -> Matrix:
        return self.ops.new_matrix(self.outputs, self.inputs, self.stacked, self.scheme, self.dtype)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """The kernel matrices that hold this weight."""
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
            own = self._slice_columns(quantize(piece.to(self.ops.device), scheme)) if scheme else piece.contiguous()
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
        for run in self.own_rows[name]:
            self.ops.write_matrix(self.value, first, self._slice_columns(rows.rows(run.start, run.stop)))
            first += len(run)

    def _slice_columns(self, rows: Quantized) -> Quantized | Tensor:
        if (run := self._columns) is None:
            return rows
        if self.scheme:
            return rows.columns(run, self.scheme.group)
        return rows.dequantize()[:, run.start : run.stop].contiguous()

    def check_order(self, name: str, rows: Quantized) -> None:
        if not _same(rows.order, self.order):
            others = (
                "its config does not declare"
                if self.is_stack
                else "differs from that of the matrices that it is fused with, or that it replaces"
            )
            raise StartupError(f"{name} has an order of inputs (act-order) that {others}, which is not supported.")


class VectorWeight(Weight):
    """A vector, or with `columns` a small table, that no GEMM takes."""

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
    """A table of integer ids below `count`."""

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

    def random_values(self, name: str, generator: torch.Generator) -> Tensor:
        return torch.randint(self._count, self.shapes[name], generator=generator, device=self.ops.device)


Declared = TypeVar("Declared", bound=Weight)


@dataclass(frozen=True)
class Scope:
    """A prefix of weight names. `scope / "mlp"` extends it, and all scopes of a model declare into one list."""

    ops: Ops
    quant_config: QuantConfig = field(default_factory=QuantConfig)
    prefix: str = ""
    quantizes: bool = True
    declared: list[Weight] = field(default_factory=list)
    adapts: bool = True
    selection: LoRASelection = field(default_factory=LoRASelection)
    mesh: Mesh = ALONE  # the ranks that the model will be sharded over
    keeps_float32: bool = False

    def __truediv__(self, name: str | int) -> Scope:
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def plain(self) -> Scope:
        """Its matrices are not quantised at load, and are dequantised if they are stored quantised."""
        return replace(self, quantizes=False)

    @property
    def unrounded(self) -> Scope:
        """Like `plain`, and tensors stored in float32 stay float32. For small weights that transformers keeps so."""
        return replace(self, quantizes=False, keeps_float32=True)

    @property
    def fixed(self) -> Scope:
        """Its GEMMs take no LoRA, since their rows are not the tokens that `selection` describes."""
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
