"""Weights are declared first and filled later, so a model's size is known before any memory is taken."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from headrace.ops import Matrix, Ops


class Weight(ABC):
    """One or more of a checkpoint's tensors, stacked along their first axis. Memory is taken at the first write."""

    def __init__(self, ops: Ops, parts: dict[str, int], columns: tuple[int, ...]) -> None:
        self.ops = ops
        self.shapes = {name: (rows, *columns) for name, rows in parts.items()}
        self.rows = sum(parts.values())
        self._first_rows = {name: sum(list(parts.values())[:index]) for index, name in enumerate(parts)}

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def write(self, name: str, first: int, rows: Tensor) -> None:
        """Sets the rows of one tensor from `first` on."""


class MatrixWeight(Weight):
    def __init__(self, ops: Ops, parts: dict[str, int], inputs: int) -> None:
        super().__init__(ops, parts, (inputs,))
        self.inputs = inputs

    @cached_property
    def value(self) -> Matrix:
        return self.ops.new_matrix(self.rows, self.inputs)

    @property
    def nbytes(self) -> int:
        return self.rows * self.inputs * self.ops.weight_dtype.itemsize

    def write(self, name: str, first: int, rows: Tensor) -> None:
        self.ops.write_matrix(self.value, self._first_rows[name] + first, rows)


class VectorWeight(Weight):
    def __init__(self, ops: Ops, parts: dict[str, int]) -> None:
        super().__init__(ops, parts, ())

    @cached_property
    def value(self) -> Tensor:
        return torch.empty(self.rows, dtype=self.ops.activation_dtype, device=self.ops.device)

    @property
    def nbytes(self) -> int:
        return self.rows * self.ops.activation_dtype.itemsize

    def write(self, name: str, first: int, rows: Tensor) -> None:
        self.value[self._first_rows[name] + first :][: len(rows)].copy_(rows)


@dataclass(frozen=True)
class Scope:
    """A prefix of tensor names. `scope / "mlp"` is a longer one, and all of them declare into the same list."""

    ops: Ops
    prefix: str = ""
    declared: list[Weight] = field(default_factory=list)

    def __truediv__(self, name: str | int) -> Scope:
        return Scope(self.ops, f"{self.prefix}{name}.", self.declared)

    def matrix(self, parts: dict[str, int], inputs: int) -> MatrixWeight:
        self.declared.append(weight := MatrixWeight(self.ops, self._named(parts), inputs))
        return weight

    def vector(self, parts: dict[str, int]) -> VectorWeight:
        self.declared.append(weight := VectorWeight(self.ops, self._named(parts)))
        return weight

    def _named(self, parts: dict[str, int]) -> dict[str, int]:
        return {self.prefix + name: rows for name, rows in parts.items()}
