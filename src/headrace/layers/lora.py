"""LoRA: room beside a product for the factors of several adapters, and which of those each token takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from headrace.ops import RANK_MULTIPLE, LoRAMapping, LoRAWeights, Matrix, Ops
from headrace.ops.sizes import round_up


class LoRASelection:
    """The adapter of each token that a model's products are being given. Outside `of`, no token has one."""

    def __init__(self) -> None:
        self.by_slot: Tensor | None = None  # int32 places of adapters, from 1; the runner provides it if it has any
        self._slots: Tensor | None = None
        self._assignment: LoRAMapping | None = None

    @property
    def active(self) -> bool:
        return self._slots is not None

    @contextmanager
    def of(self, slots: Tensor) -> Iterator[None]:
        """The tokens belong to those slots."""
        self._slots = None if self.by_slot is None else slots
        try:
            yield
        finally:
            self._slots = self._assignment = None

    def narrow(self, slots: Tensor, tokens: Tensor) -> None:
        """From here on, products are given only those tokens of `slots`."""
        if self.active:
            self._slots, self._assignment = slots.index_select(0, tokens), None

    def assignment(self, ops: Ops, places: int) -> LoRAMapping:
        """It is made once, by the first product that needs it."""
        assert self.by_slot is not None and self._slots is not None
        if self._assignment is None:
            self._assignment = ops.map_loras(self.by_slot.index_select(0, self._slots)[:, None], places)
        return self._assignment


class LoRABuffers:
    """For each of `places` adapters and each of a weight's `stacked` matrices, two that correct it: up @ down.

    Fused parts have `rank` rows of `down` each, so `up` is block-diagonal, and kernels need know nothing of parts.
    """

    def __init__(self, ops: Ops, selection: LoRASelection, places: int, shape: tuple[int, int, int], rank: int) -> None:
        self._ops = ops
        self._selection = selection
        self._places = places
        self.stacked, self.outputs, self.inputs = shape
        self.rank = round_up(rank, RANK_MULTIPLE)  # of all parts together

    @property
    def active(self) -> bool:
        return self._selection.active

    @property
    def nbytes(self) -> int:
        return self._places * self.stacked * self.rank * (self.inputs + self.outputs) * self._ops.weight_dtype.itemsize

    @cached_property
    def matrices(self) -> tuple[Matrix, Matrix]:
        count, new = self._places * self.stacked, self._ops.new_matrix
        return new(self.rank, self.inputs, count), new(self.outputs, self.rank, count)

    def allocate(self) -> None:
        """Before any pass is recorded, whose memory would not last."""
        _ = self.matrices

    def blank(self) -> tuple[Tensor, Tensor]:
        """One adapter's down and up, as zeros on the host."""
        pinned, dtype = self._ops.device.type == "cuda", self._ops.weight_dtype
        down = torch.zeros(self.stacked, self.rank, self.inputs, dtype=dtype, pin_memory=pinned)
        return down, torch.zeros(self.stacked, self.outputs, self.rank, dtype=dtype, pin_memory=pinned)

    def write(self, place: int, halves: tuple[Tensor, Tensor] | None) -> None:
        """None stands for an adapter that leaves this product alone."""
        for matrix, half in zip(self.matrices, halves or self.blank(), strict=True):
            for index, rows in enumerate(half.to(self._ops.device, non_blocking=True), (place - 1) * self.stacked):
                self._ops.write_matrix(matrix, index * matrix.outputs, rows)

    def correction(self, assignment: LoRAMapping | None = None) -> LoRAWeights:
        return LoRAWeights(*self.matrices, assignment or self._selection.assignment(self._ops, self._places))

    def token_places(self) -> Tensor:
        """[tokens, 1] int32"""
        return self._selection.assignment(self._ops, self._places).ids

    def assign_routes(self, experts: Tensor, places: Tensor) -> LoRAMapping:
        """`experts` is [tokens, routes] int32. An id outside the stack has no matrix to correct."""
        corrected = (places > 0) & (experts >= 0) & (experts < self.stacked)
        return self._ops.map_loras(((places - 1) * self.stacked + 1 + experts) * corrected, self._places * self.stacked)


class EmbeddingLoRABuffers(LoRABuffers):
    """Of an embedding, whose inputs are the vocabulary. `down` is kept as a table, with a row for each token."""

    @cached_property
    def matrices(self) -> tuple[Matrix, Matrix]:
        new = self._ops.new_matrix
        return new(self._places * self.inputs, self.rank), new(self.outputs, self.rank, self._places)

    @cached_property
    def _identities(self) -> Matrix:
        """In place of a first product, since the lookup has done its work."""
        return self._ops.new_matrix(self.rank, self.rank, self._places)

    def write(self, place: int, halves: tuple[Tensor, Tensor] | None) -> None:
        down, up = (half[0].to(self._ops.device, non_blocking=True) for half in halves or self.blank())
        contents = (down.T, up, torch.eye(self.rank, device=self._ops.device))
        for matrix, rows in zip((*self.matrices, self._identities), contents, strict=True):
            self._ops.write_matrix(matrix, (place - 1) * len(rows), rows)

    def correct(self, embeddings: Tensor, token_ids: Tensor) -> Tensor:
        table, up, assignment = self.correction()
        rows = self._ops.embed((assignment.ids[:, 0] - 1).clamp(min=0) * self.inputs + token_ids, table)
        return self._ops.add_lora(embeddings, rows, LoRAWeights(self._identities, up, assignment))

    def allocate(self) -> None:
        super().allocate()
        _ = self._identities
