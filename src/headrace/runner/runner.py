"""Turns steps into work on the device, without ever waiting for it."""

import numpy as np
import torch
from torch import Tensor

from headrace.contract.cache import Capacity
from headrace.contract.step import Masks, Step
from headrace.drafting import Drafter
from headrace.models import LanguageModel
from headrace.ops import MANY_TOKENS, Batch, Ops
from headrace.ops.transfer import upload
from headrace.runner.cost import estimate_cost
from headrace.runner.draws import Draws
from headrace.runner.expert_load import ExpertLoad
from headrace.runner.inputs import Shape, StepInputs
from headrace.runner.recordings import Recordings, doublings, mixed
from headrace.runner.result import Pending
from headrace.runner.tables import SlotTables
from headrace.sampling import Processors


class ModelRunner:
    _shape: Shape  # of the last forward pass

    def __init__(
        self, model: LanguageModel, ops: Ops, capacity: Capacity, drafter: Drafter | None, processors: Processors,
        counts_experts: bool = False,
    ) -> None:  # fmt: skip
        self.model = model
        self.ops = ops
        self.capacity = capacity
        self._drafter = drafter
        self._processors = processors
        self._tables = SlotTables(ops, capacity)
        self._inputs = StepInputs(ops, capacity)
        self._passes = Recordings(ops, self._run_model)
        self._draws = Draws(model, ops, capacity, self._tables, self._inputs, processors)
        self.mask_space = self._draws.masks.space
        self._expert_load = ExpertLoad(model, ops, capacity.step_tokens)
        self._counts_experts = counts_experts
        self._provide_layers()
        self.cost = estimate_cost(model, ops, capacity.step_tokens)

    def warm_up(self, shapes: list[Shape]) -> None:
        """Records `shapes`, and runs every other kernel that a step could need, all on nothing but padding."""
        capacity = self.capacity
        nothing = Step(slots=[], counts=[], samples=[], ends=[])

        def prepare(shape: Shape) -> None:
            self._inputs.write(nothing, shape)

        self._passes.record_ahead(shapes, prepare)
        self._draws.warm_up(shapes, prepare)
        # Kernels are chosen by powers of two of the tokens, and by whether rows are few.
        crowded = [mixed(tokens, capacity) for tokens in doublings(min(capacity.step_tokens, MANY_TOKENS))]
        for shape in map(self._passes.fit, (*crowded, mixed(capacity.step_tokens, capacity)._replace(rows=1))):
            if shape not in shapes:
                prepare(shape)
                self._passes.run(shape)

    def forward(self, step: Step) -> None:
        shape = self._shape = self._passes.fit(Shape.of(step))
        changes = self._tables.changes(step)
        if changes.shape[1] > shape.changes:  # a long prompt has joined
            self._tables.apply(*upload(changes, np.int64, self.ops.device))
            changes = changes[:, :0]
        self._inputs.write(step, shape, changes)
        self._passes.run(shape)
        if step.joins:  # now that the device is busy
            self._draws.join(step.joins)
        if self._counts_experts:
            self._expert_load.count(sum(step.counts), step.outputs)

    def sample(self, step: Step, masks: Masks | None) -> Pending:
        result = self._draws(step, self._shape, masks)
        if self._drafter and result.tokens is not None:
            result.drafts = self._draft(self._drafter, step)
        return Pending(step, result, self._processors, self.ops.device)

    def expert_load(self) -> dict[int, list[int]]:
        return self._expert_load.read()

    def _run_model(self, shape: Shape) -> Tensor:
        """This gets recorded, so all that changes from step to step must come from device memory."""
        tables, inputs, decoder = self._tables, self._inputs.sections(shape), self.model.decoder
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
        hidden = decoder.forward(decoder.embed(token_ids), batch, inputs.outputs)
        return self._draws.hidden[: shape.outputs].copy_(hidden)

    def _draft(self, drafter: Drafter, step: Step) -> Tensor:
        tables, device = self._tables, self.ops.device
        sampled = [slot for slot, samples in zip(step.slots, step.samples, strict=True) if samples]
        slots = upload(sampled, np.int64, device)
        lengths = tables.computed[slots] + 1
        drafts, promising = drafter.propose(tables.tokens[slots, : max(step.ends) + 1], lengths)
        tables.tokens[slots[:, None], lengths[:, None] + torch.arange(self.capacity.drafts, device=device)] = drafts
        return torch.cat([promising[:, None], drafts], dim=1)

    def _provide_layers(self) -> None:
        capacity = self.capacity
        rotaries = {layer.rotary for layer in self.model.readers}
        rotations = {rotary: rotary.rotation(capacity.context, self.ops.device) for rotary in rotaries}
        for layer in self.model.readers:
            window = layer.spec.window
            table = self._tables.pages[capacity.windows.index(window)]
            layer.cache = self.ops.new_cache(layer.spec, capacity.pool(window) + 1, capacity.page_size, table)
            layer.rotation = rotations[layer.rotary]
