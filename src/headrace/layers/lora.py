"""Multi-LoRA layers: a GEMM's buffers for the adapters in the LoRA slots, and the token-to-adapter mapping."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from headrace.ops import RANK_MULTIPLE, LoRAMapping, LoRAWeights, Matrix, Ops
from headrace.ops.sizes import round_up


class LoRASelection:
    """Which adapter each token of the current pass uses. Outside `of`, no token has one."""

    def __init__(self) -> None:
        self.by_slot: Tensor | None = None  # each request slot's LoRA slot (int32, from 1); set by the runner
        self._slots: Tensor | None = None
        self._mapping: LoRAMapping | None = None

    @property
    def active(self) -> bool:
        return self._slots is not None

    @contextmanager
    def of(self, slots: Tensor) -> Iterator[None]:
        """Activates LoRA for one pass. `slots` holds each token's request slot."""
        self._slots = None if self.by_slot is None else slots
        try:
            yield
        finally:
            self._slots = self._mapping = None

    def narrow(self, slots: Tensor, tokens: Tensor) -> None:
        """From here on, the GEMMs see only the rows `tokens` of `slots`."""
        if self.active:
            self._slots, self._mapping = slots.index_select(0, tokens), None

    def mapping(self, ops: Ops, num_slots: int) -> LoRAMapping:
        """Computed once, by the first GEMM that needs it."""
        assert self.by_slot is not None and self._slots is not None
        if self._mapping is None:
            self._mapping = ops.map_loras(self.by_slot.index_select(0, self._slots)[:, None], num_slots)
        return self._mapping


class LoRABuffers:
    """LoRA's A (`down`) and B (`up`) for each LoRA slot and each of a weight's `stacked` matrices: W + up @ down.

    Each fused part has its own rows of `down`, so `up` is block-diagonal and the kernels need not know about parts.
    """

    def __init__(
        self, ops: Ops, selection: LoRASelection, num_slots: int, shape: tuple[int, int, int], rank: int
    ) -> None:
        self._ops = ops
        self._selection = selection
        self._num_slots = num_slots
        self.stacked, self.outputs, self.inputs = shape
        self.rank = round_up(rank, RANK_MULTIPLE)  # of all parts together

    @property
    def active(self) -> bool:
        return self._selection.active

    @property
    def nbytes(self) -> int:
        elements = self._num_slots * self.stacked * self.rank * (self.inputs + self.outputs)
        return elements * self._ops.weight_dtype.itemsize

    @cached_property
    def matrices(self) -> tuple[Matrix, Matrix]:
        count, new = self._num_slots * self.stacked, self._ops.new_matrix
        return new(self.rank, self.inputs, count), new(self.outputs, self.rank, count)

    def allocate(self) -> None:
        """Must run before any CUDA graph capture, since memory allocated during one would not last."""
        _ = self.matrices

    def zeros(self) -> tuple[Tensor, Tensor]:
        """One adapter's down and up, as zeros on the host."""
        pinned, dtype = self._ops.device.type == "cuda", self._ops.weight_dtype
        down = torch.zeros(self.stacked, self.rank, self.inputs, dtype=dtype, pin_memory=pinned)
        return down, torch.zeros(self.stacked, self.outputs, self.rank, dtype=dtype, pin_memory=pinned)

    def write(self, lora_slot: int, pair: tuple[Tensor, Tensor] | None) -> None:
        """`pair` is (down, up), or None for an adapter that does not target this GEMM."""
        first = (lora_slot - 1) * self.stacked
        for matrix, tensor in zip(self.matrices, pair or self.zeros(), strict=True):
            for index, rows in enumerate(tensor.to(self._ops.device, non_blocking=True), first):
                self._ops.write_matrix(matrix, index * matrix.outputs, rows)

    def lora_weights(self, mapping: LoRAMapping | None = None) -> LoRAWeights:
        return LoRAWeights(*self.matrices, mapping or self._selection.mapping(self._ops, self._num_slots))

    def token_lora_slots(self) -> Tensor:
        """Each token's LoRA slot: [tokens, 1] int32."""
        return self._selection.mapping(self._ops, self._num_slots).ids

    def expert_mapping(self, topk_ids: Tensor, lora_slots: Tensor) -> LoRAMapping:
        """Maps token-expert pairs to LoRA matrices. `topk_ids` is [tokens, k] int32; ids outside the stack get none."""
        has_lora = (lora_slots > 0) & (topk_ids >= 0) & (topk_ids < self.stacked)
        ids = ((lora_slots - 1) * self.stacked + 1 + topk_ids) * has_lora
        return self._ops.map_loras(ids, self._num_slots * self.stacked)


class EmbeddingLoRABuffers(LoRABuffers):
    """LoRA for an embedding, whose inputs are the vocabulary. `down` is stored as a table with a row for each token."""

    @cached_property
    def matrices(self) -> tuple[Matrix, Matrix]:
        new = self._ops.new_matrix
        return new(self._num_slots * self.inputs, self.rank), new(self.outputs, self.rank, self._num_slots)

    @cached_property
    def _identities(self) -> Matrix:
        """They stand in for the down GEMM, whose work the table lookup has done."""
        return self._ops.new_matrix(self.rank, self.rank, self._num_slots)

    def write(self, lora_slot: int, pair: tuple[Tensor, Tensor] | None) -> None:
        down, up = (tensor[0].to(self._ops.device, non_blocking=True) for tensor in pair or self.zeros())
        contents = (down.T, up, torch.eye(self.rank, device=self._ops.device))
        for matrix, rows in zip((*self.matrices, self._identities), contents, strict=True):
            self._ops.write_matrix(matrix, (lora_slot - 1) * len(rows), rows)

    def add_lora(self, embeddings: Tensor, token_ids: Tensor) -> Tensor:
        table, up, mapping = self.lora_weights()
        rows = self._ops.embed((mapping.ids[:, 0] - 1).clamp(min=0) * self.inputs + token_ids, table)
        return self._ops.add_lora(embeddings, rows, LoRAWeights(self._identities, up, mapping))

    def allocate(self) -> None:
        super().allocate()
        _ = self._identities
