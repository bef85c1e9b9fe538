"""Proposes draft tokens with a draft model: one graph replay per draft, which reads the last from the token table."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.contract.kv_cache import EngineLimits
from headrace.ops import Batch, SharedPrefixes
from headrace.ops.sizes import round_up
from headrace.ops.transfer import stage
from headrace.runner.cuda_graphs import GraphRunner, decode_shape, powers_of_two
from headrace.runner.input_buffers import Shape
from headrace.runner.rope import ScaledRope
from headrace.runner.slot_tables import ALIGNMENT, SlotTables
from headrace.sampling import Sampler
from headrace.speculative import DraftModel


class ModelDrafter:
    """Drafts are sampled with the target's settings and noise for that position, so close logits give equal tokens."""

    def __init__(
        self, model: DraftModel, capacity: EngineLimits, tables: SlotTables, sampler: Sampler, rope: ScaledRope | None
    ) -> None:
        ops, width = model.ops, round_up(capacity.slots + 1, ALIGNMENT)
        self._model = model
        self._tables = tables
        self._sampler = sampler
        self._rope = rope
        self._padding = capacity.slots
        self._rows = ops.zeros((3, width), torch.int64)  # slots, starts, and how many rows are not padding
        self._positions = ops.zeros((width,), torch.int64)
        self._numbers = torch.arange(max(width, capacity.drafts + 1), device=ops.device)
        self._unshared = ops.zeros((width,), torch.int64)
        self._graphs = GraphRunner(ops, self._draft_step)
        for moe in model.moes:
            moe.topk_ids = ops.zeros((capacity.step_tokens, moe.routes), torch.int32)
        self._max_rows = min(capacity.slots, capacity.step_tokens)

    def warm_up(self, capture: bool) -> None:
        shapes = [decode_shape(rows) for rows in powers_of_two(self._max_rows)]
        self._graphs.capture_at_startup(shapes if capture else [], lambda _: self._begin([]))
        for shape in shapes:
            self._begin([])
            self._graphs.run(shape)

    def propose(self, slots: Sequence[int], depth: int) -> Tensor:
        count, shape = len(slots), self._graphs.fit(decode_shape(len(slots)))
        self._begin(slots)
        for _ in range(depth):
            self._graphs.run(shape)
        columns = self._positions[:count, None] - depth + self._numbers[: depth + 1]
        proposals: Tensor = self._tables.tokens[self._rows[0, :count, None], columns]
        proposals[:, 0].fill_(depth)
        return proposals

    def _begin(self, slots: Sequence[int]) -> None:
        rows = np.full(self._rows.shape, len(slots), np.int64)
        rows[0] = self._padding
        rows[:2, : len(slots)] = slots, range(len(slots))
        self._rows.copy_(stage(rows, np.int64, self._rows.device), non_blocking=self._rows.is_cuda)
        torch.index_select(self._tables.computed, 0, self._rows[0], out=self._positions)

    def _draft_step(self, shape: Shape) -> Tensor:
        """Runs under graph capture."""
        count, tokens, none = shape.rows, self._tables.tokens, self._unshared
        slots, positions = self._rows[0, :count], self._positions[:count]
        token_ids = tokens[slots, positions]
        shared = SharedPrefixes(none[:count], none[: count + 1], none[:count], none[:1], none[:count], none[:count])
        rows = (self._rows[1, : count + 1], self._numbers[:count], self._rows[2, :1])
        batch = Batch(slots, positions, *rows, shared, 1, token_ids)
        logits = self._model.predict(token_ids, self._rope.add_to(batch) if self._rope else batch)
        sampled = self._sampler.sample(logits, slots, positions.add_(1)).clamp(min=0)  # any draft will do for NO_TOKEN
        tokens[slots, positions] = sampled
        return sampled
