"""Turns steps into work on the device, without ever waiting for it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.contract.cache import CacheSpec, Capacity
from headrace.contract.step import Masks, PendingResult, Step
from headrace.drafting import DraftModel
from headrace.layers import CacheReader
from headrace.models import Runnable
from headrace.ops import MANY_TOKENS, Batch, PagedCache
from headrace.ops.transfer import upload
from headrace.runner.adapters import DeviceAdapters
from headrace.runner.cost import estimate_cost
from headrace.runner.expert_load import ExpertLoad
from headrace.runner.inputs import Shape, StepInputs
from headrace.runner.media import MediaInputs
from headrace.runner.recordings import Recordings, decoding, doublings, mixed
from headrace.runner.tables import SlotTables


class ModelRunner(ABC):
    """The forward pass. What follows it depends on the model's head."""

    mask_space: NDArray[np.int32]
    draft_model: DraftModel | None = None
    _outputs: Tensor  # where a pass leaves its vectors
    _shape: Shape  # of the last pass

    def __init__(
        self, model: Runnable, capacity: Capacity, counts_experts: bool, draft_readers: Sequence[CacheReader] = ()
    ) -> None:
        self.model = model
        self.ops = ops = model.ops
        self.capacity = capacity
        self.adapters: DeviceAdapters | None = None  # set before any pass
        self.readers = [*model.readers, *draft_readers]
        self._tables = SlotTables(ops, capacity)
        self._inputs = StepInputs(ops, capacity)
        self._media = MediaInputs(model, capacity, model.media) if model.media else None
        self._passes = Recordings(ops, self._run_model, model.recordable)
        self._expert_load = ExpertLoad(model, ops, capacity.step_tokens)
        self._counts_experts = counts_experts
        self._provide_layers()
        self.cost = estimate_cost(model, ops, capacity.step_tokens)

    @abstractmethod
    def sample(self, step: Step, masks: Masks | None) -> PendingResult: ...

    def warm_up(self, shapes: list[Shape]) -> None:
        """Records `shapes`, and runs every other kernel that a step could need, all on nothing but padding."""
        capacity = self.capacity
        self._passes.record_ahead(shapes, self._pad)
        # Kernels are chosen by powers of two of the tokens, and by whether rows are few.
        crowded = [mixed(tokens, capacity) for tokens in doublings(min(capacity.step_tokens, MANY_TOKENS))]
        if capacity.drafts:  # and then by whether any row has several
            crowded.append(decoding(min(capacity.slots, capacity.step_tokens)))
        for shape in map(self._passes.fit, (*crowded, mixed(capacity.step_tokens, capacity)._replace(rows=1))):
            if shape not in shapes:
                self._pad(shape)
                self._passes.run(shape)

    def forward(self, step: Step) -> None:
        shape = self._shape = self._passes.fit(Shape.of(step))
        changes = self._tables.changes(step)
        if changes.shape[1] > shape.changes:  # a long prompt has joined
            self._tables.apply(*upload(changes, np.int64, self.ops.device))
            changes = changes[:, :0]
        self._inputs.write(step, shape, changes)
        if self.adapters:
            self.adapters.write(step)
        if self._media:
            self._media.write(step, shape.tokens)
        if self._media and self._media.viewers:
            self._run_model(shape)
        else:
            self._passes.run(shape)
        if self._counts_experts:
            self._expert_load.count(sum(step.counts), step.outputs)

    def expert_load(self) -> dict[int, list[int]]:
        return self._expert_load.read()

    def _run_model(self, shape: Shape) -> Tensor:
        """This gets recorded, so all that changes from step to step must come from device memory."""
        tables, inputs = self._tables, self._inputs.sections(shape)
        tables.apply(inputs.change_places, inputs.change_values)
        positions = tables.computed.index_select(0, inputs.token_slots).add_(inputs.token_offsets)
        token_ids = tables.read_tokens(inputs.token_slots, positions, inputs.token_drafts)
        tables.computed.index_add_(0, inputs.row_slots, inputs.row_counts)
        batch = Batch(
            inputs.token_slots,
            positions,
            inputs.row_starts,
            inputs.row_order,
            inputs.live_rows,
            inputs.shared,
            shape.widest,
            token_ids,
        )
        return self._outputs[: shape.outputs].copy_(self._run_layers(token_ids, batch, inputs.outputs))

    def _run_layers(self, token_ids: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        return self.model.run(token_ids, self._media.add_to(batch) if self._media else batch, outputs)

    def _pad(self, shape: Shape) -> None:
        self._inputs.write(Step(slots=[], counts=[], samples=[], ends=[]), shape)

    def _provide_layers(self) -> None:
        capacity = self.capacity
        rotaries = {layer.rotary for layer in self.readers}
        rotations = {rotary: rotary.rotation(capacity.context, self.ops.device) for rotary in rotaries}

        def new_cache(spec: CacheSpec) -> PagedCache:
            table = self._tables.pages[capacity.windows.index(spec.window)]
            return self.ops.new_cache(spec, capacity.pool(spec.window) + 1, capacity.page_size, table)

        scratch = cache(new_cache)
        for layer in self.readers:
            layer.cache = (scratch if layer.spec.both_ways else new_cache)(layer.spec)
            layer.rotation = rotations[layer.rotary]
