"""Turns steps into work on the device, without ever waiting for it."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from headrace.contract.cache import Capacity
from headrace.contract.step import Masks, Step
from headrace.drafting import Drafter
from headrace.models import LanguageModel
from headrace.ops import MANY_TOKENS, Batch, Ops
from headrace.ops.transfer import stage, upload
from headrace.runner.cost import estimate_cost
from headrace.runner.inputs import Shape, StepInputs
from headrace.runner.recordings import Recordings, decoding, mixed
from headrace.runner.result import REJECTED, DeviceResult, Pending
from headrace.runner.tables import SlotTables
from headrace.sampling import Processors, Sampler, Samples, ScoreTensors, score

SCORING_BLOCK = 256
"""A prompt's logits exist for only this many positions at a time."""


class ModelRunner:
    _shape: Shape  # of the last forward pass

    def __init__(
        self, model: LanguageModel, ops: Ops, capacity: Capacity, drafter: Drafter | None, processors: Processors
    ) -> None:
        self.model = model
        self.ops = ops
        self.capacity = capacity
        self._drafter = drafter
        self._processors = processors
        self._tables = SlotTables(ops, capacity)
        self._inputs = StepInputs(ops, capacity)
        self._sampler = Sampler(ops, capacity.slots + 1, model.config.vocab_size)
        self._hidden = ops.zeros((capacity.step_tokens, model.config.hidden_size), ops.activation_dtype)  # of outputs
        self._passes = Recordings(ops, self._run_model)
        self._draws = Recordings(ops, self._draw_plainly)
        shape = (capacity.step_samples, -(-model.config.vocab_size // 32))
        self.mask_space = stage(np.empty(shape, np.int32), np.int32, ops.device).numpy()
        self._provide_layers()
        self.cost = estimate_cost(model, ops, capacity.step_tokens)

    def warm_up(self, shapes: list[Shape]) -> None:
        """Records `shapes`, and runs every other kernel that a step could need, all on nothing but padding."""
        ops, capacity = self.ops, self.capacity
        nothing = Step(slots=[], counts=[], samples=[], ends=[])

        def prepare(shape: Shape) -> None:
            self._inputs.write(nothing, shape)

        self._passes.record_ahead(shapes, prepare)
        self._draws.record_ahead([shape for shape in shapes if shape.widest == 1], prepare)
        # Kernels are chosen by powers of two of the tokens, and by whether rows are few.
        crowded = [mixed(tokens, capacity) for tokens in _doublings(min(capacity.step_tokens, MANY_TOKENS))]
        for shape in map(self._passes.fit, (*crowded, mixed(capacity.step_tokens, capacity)._replace(rows=1))):
            if shape not in shapes:
                prepare(shape)
                self._passes.run(shape)
        for samples in _doublings(max(capacity.step_samples, SCORING_BLOCK)):
            logits = self.model.head(self._hidden[:samples])[:1]
        first = ops.zeros((1,), torch.int64)
        ops.mask(logits, first, upload(self.mask_space[:1], np.int32, ops.device))
        for each in (logits, logits.float()):
            self._sampler.draw(each, first, first)
            ops.log_softmax(each)

    def forward(self, step: Step) -> None:
        self._tables.write(step)
        self._shape = self._passes.fit(Shape.of(step))
        self._inputs.write(step, self._shape)
        self._passes.run(self._shape)
        if step.joins:  # now that the device is busy
            self._sampler.join(step.joins)
            self._processors.join(step.joins)

    def sample(self, step: Step, masks: Masks | None) -> Pending:
        result = DeviceResult(prompt_scores=list(self._score_prompts(step)))
        if count := sum(step.samples):
            if masks is None and max(step.samples) == 1 and self._sampler.is_plain(step.slots):
                result.tokens = self._draws.run(self._draws.fit(decoding(count)))[:count]
            else:
                self._draw(step, masks, result)
            if self._drafter:
                result.drafts = self._draft(self._drafter, step)
        return Pending(step, result, self._processors, self.ops.device)

    def _run_model(self, shape: Shape) -> Tensor:
        """This gets recorded, so all that changes from step to step must come from device memory."""
        tables, inputs, decoder = self._tables, self._inputs.sections(shape), self.model.decoder
        positions = tables.computed.index_select(0, inputs.token_slots).add_(inputs.token_offsets)
        token_ids = tables.tokens[inputs.token_slots, positions]
        tables.computed.index_add_(0, inputs.row_slots, inputs.row_counts)
        batch = Batch(
            inputs.token_slots,
            positions,
            inputs.row_starts,
            inputs.row_order,
            inputs.live_rows,
            inputs.shared,
            shape.widest,
        )
        hidden = decoder.forward(decoder.embedding.lookup(token_ids), batch, inputs.outputs)
        return self._hidden[: shape.outputs].copy_(hidden)

    def _draw_plainly(self, shape: Shape) -> Tensor:
        """What `_draw` comes to when no row asks for more than the filters. This gets recorded too."""
        slots = self._inputs.sections(shape).sample_slots[: shape.outputs]
        positions = self._tables.computed.index_select(0, slots)
        drawn = self._sampler.draw(self.model.head(self._hidden[: shape.outputs]), slots, positions)
        self._tables.tokens[slots, positions] = drawn
        return drawn

    def _draw(self, step: Step, masks: Masks | None, result: DeviceResult) -> None:
        tables, inputs = self._tables, self._inputs.sections(self._shape)
        host_slots = [slot for slot, samples in zip(step.slots, step.samples, strict=True) for _ in range(samples)]
        count = len(host_slots)
        slots, hidden = inputs.sample_slots[:count], self._hidden[:count]
        positions = tables.computed.index_select(0, slots)
        verifies = max(step.samples) > 1
        if verifies:
            positions -= inputs.sample_lags[:count]
        samples = Samples(host_slots, slots, positions, max(step.ends))

        logits = self._sampler.adjust(self.model.head(hidden), samples, masks, tables.tokens)
        self._processors.apply(step, logits)
        drawn = self._sampler.draw(logits, slots, positions)
        result.scores = self._sampler.score(logits, hidden, samples, drawn)
        result.tokens = self._verify(samples, drawn) if verifies else drawn
        tables.tokens[slots, positions] = drawn

    def _verify(self, samples: Samples, drawn: Tensor) -> Tensor:
        """Winds each slot back to its first draft that differs from the draw. What was drawn after it is rejected."""
        computed = self._tables.computed
        wrong = drawn != self._tables.tokens[samples.slots, samples.positions]
        computed.scatter_reduce_(0, samples.slots, torch.where(wrong, samples.positions, samples.last_position), "amin")
        return drawn.masked_fill(samples.positions > computed[samples.slots], REJECTED)

    def _draft(self, drafter: Drafter, step: Step) -> Tensor:
        tables, device = self._tables, self.ops.device
        sampled = [slot for slot, samples in zip(step.slots, step.samples, strict=True) if samples]
        slots = upload(sampled, np.int64, device)
        lengths = tables.computed[slots] + 1
        drafts, promising = drafter.propose(tables.tokens[slots, : max(step.ends) + 1], lengths)
        tables.tokens[slots[:, None], lengths[:, None] + torch.arange(self.capacity.drafts, device=device)] = drafts
        return torch.cat([promising[:, None], drafts], dim=1)

    def _score_prompts(self, step: Step) -> Iterator[tuple[int, ScoreTensors]]:
        outputs = sum(step.samples)
        for span in step.prompt_spans:
            slot = step.slots[span.row]
            span_position = self._tables.computed[slot] - step.counts[span.row] + span.first
            for first in range(0, span.count, SCORING_BLOCK):
                end = min(first + SCORING_BLOCK, span.count)
                hidden = self._hidden[outputs + first : outputs + end]
                following = span_position + torch.arange(first + 1, end + 1, device=self.ops.device)
                token_ids = self._tables.tokens[slot][following]
                yield span.row, score(self.ops, self.model.head(hidden), hidden, token_ids, self._sampler.queries[slot])
            outputs += span.count

    def _provide_layers(self) -> None:
        capacity = self.capacity
        rotations = {(layer.rope, layer.spec.head_size) for layer in self.model.attentions}
        angles = {(rope, size): rope.angles(size, capacity.context, self.ops.device) for rope, size in rotations}
        for layer in self.model.attentions:
            table = self._tables.pages[capacity.groups.index(layer.spec)]
            layer.cache = self.ops.new_cache(layer.spec, capacity.pages + 1, capacity.page_size, table)
            layer.angles = angles[layer.rope, layer.spec.head_size]


def _doublings(most: int) -> list[int]:
    return [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]
