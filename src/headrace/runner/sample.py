"""Runs the LM head and the sampler: from a forward pass's hidden states to tokens, verified drafts and logprobs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.contract.extras import ExtrasQuery
from headrace.contract.kv_cache import EngineLimits
from headrace.contract.step import Masks, NewRequest, Step
from headrace.distributed import Group
from headrace.models import Generative
from headrace.ops import Ops
from headrace.ops.sizes import ceil_div, round_up
from headrace.ops.transfer import stage
from headrace.runner.cuda_graphs import GraphRunner, decode_shape, powers_of_two
from headrace.runner.extras import OutputGatherer, locate_prompt_spans
from headrace.runner.input_buffers import Shape, StepInputs
from headrace.runner.result import REJECTED, DeviceResult
from headrace.runner.slot_tables import ALIGNMENT, SlotTables
from headrace.sampling import LogprobTensors, Processors, Sampler, Samples, compute_logprobs

LOGPROB_CHUNK = 256
"""A prompt's logits exist for only this many positions at a time."""

UNMASKED = -1
NO_EXTRAS = ExtrasQuery()
ANY_SHAPE = decode_shape(1)  # the inputs that describe samples have the same offsets for all shapes


class MaskBuffer:
    """Grammar bitmasks: each sample's mask index, and then the masks, so that one copy takes both to the device."""

    def __init__(self, samples: int, vocab_size: int, device: torch.device) -> None:
        self._start = round_up(samples, ALIGNMENT)
        words = ceil_div(vocab_size, 32)
        self._host = stage(np.empty(self._start + samples * words, np.int32), np.int32, device)
        self._device = self._host.to(device)
        self._host_numbers = self._host[: self._start].numpy()
        self.space = self._host[self._start :].view(samples, words).numpy()
        self.numbers = self._device[: self._start]
        self.bits = self._device[self._start :].view(samples, words)
        self.upload(None)

    def upload(self, masks: Masks | None) -> None:
        """The bits are in `space` already."""
        self._host_numbers.fill(UNMASKED)
        end = self._start
        if masks is not None:
            self._host_numbers[masks.samples] = np.arange(len(masks.samples))
            end += masks.bits.size
        self._device[:end].copy_(self._host[:end], non_blocking=self._device.is_cuda)


class SampleRunner:
    """Filters, grammar masks and drafts need only data from the host, so steps with nothing more run as graphs."""

    def __init__(
        self,
        model: Generative,
        ops: Ops,
        capacity: EngineLimits,
        tables: SlotTables,
        inputs: StepInputs,
        processors: Processors,
        tp_group: Group | None,
    ) -> None:
        sizes = model.sizes
        self.hidden = ops.zeros((capacity.step_tokens, sizes.hidden), ops.activation_dtype)  # of the outputs
        self.masks = MaskBuffer(capacity.step_samples, sizes.vocab, ops.device)
        self._model = model
        self._hidden_states = OutputGatherer(ops.device)
        self._routed_experts = OutputGatherer(ops.device)
        self._ops = ops
        self._capacity = capacity
        self._tables = tables
        self._inputs = inputs
        self._processors = processors
        self.sampler = Sampler(ops, capacity.slots + 1, sizes.vocab, tp_group)
        self._graphs = {
            checked: GraphRunner(ops, partial(self._sample, checked), model.capturable) for checked in (False, True)
        }

    def warm_up(self, shapes: list[Shape], prepare: Callable[[Shape], None]) -> None:
        most = self._capacity.step_samples
        counts = sorted({shape.outputs for shape in shapes if shape.outputs <= most})
        for graphs in self._graphs.values():
            graphs.capture_at_startup([decode_shape(count) for count in counts], lambda _: prepare(ANY_SHAPE))
        for samples in powers_of_two(max(most, LOGPROB_CHUNK)):
            hidden = self.hidden[:samples]
            logits = self._head(hidden, self._ops.zeros((len(hidden),), torch.int64))[:1]
        self._ops.mask(logits, self.masks.numbers, self.masks.bits)
        first = self._ops.zeros((1,), torch.int64)
        for each in (logits, logits.float()):
            self.sampler.sample(each, first, first)
            self._ops.log_softmax(each)

    def add_requests(self, new_requests: Sequence[NewRequest]) -> None:
        self.sampler.add_requests(new_requests)
        self._processors.add_requests(new_requests)
        for new in new_requests:
            query = new.extras or NO_EXTRAS
            self._hidden_states.add_request(new.slot, query.hidden_states_from)
            self._routed_experts.add_request(new.slot, query.routed_experts_from)

    def __call__(self, step: Step, shape: Shape, masks: Masks | None) -> DeviceResult:
        """`shape` is that of the step's forward pass."""
        result = DeviceResult(prompt_logprobs=list(self._prompt_logprobs(step)))
        if self._hidden_states.first_positions:
            result.hidden_states = self._hidden_states.gather(step, partial(self.hidden.index_select, 0))
        if self._routed_experts.first_positions:
            outputs = self._inputs.sections(shape).outputs
            result.routed_experts = self._routed_experts.gather(step, partial(self._model.routed_experts, outputs))
        if count := sum(step.samples):
            checked = masks is not None or max(step.samples) > 1
            if checked:
                self.masks.upload(masks)
            if self.sampler.is_plain(step.slots):
                graphs = self._graphs[checked]
                result.tokens = graphs.run(graphs.fit(decode_shape(count)))[:count]
            else:
                self._sample_eagerly(step, count, checked, result)
        return result

    def _head(self, hidden: Tensor, slots: Tensor) -> Tensor:
        with self._model.selection.of(slots):
            return self._model.logits(hidden)

    def _sample(self, checked: bool, shape: Shape) -> Tensor:
        logits, slots, positions = self._compute_logits(shape.outputs, checked)
        return self._verify(self.sampler.sample(logits, slots, positions), slots, positions, checked)

    def _sample_eagerly(self, step: Step, count: int, checked: bool, result: DeviceResult) -> None:
        logits, slots, positions = self._compute_logits(count, checked)
        host_slots = [slot for slot, samples in zip(step.slots, step.samples, strict=True) for _ in range(samples)]
        samples = Samples(host_slots, slots, positions, max(step.ends))
        logits = self.sampler.adjust(logits, samples, self._tables.tokens)
        self._processors.apply(step, logits)
        sampled = self.sampler.sample(logits, slots, positions)
        result.logprobs = self.sampler.logprobs(logits, samples, sampled.clamp(min=0))
        result.tokens = self._verify(sampled, slots, positions, checked)

    def _compute_logits(self, count: int, checked: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, slots and positions of the samples. A step is `checked` if it has masks or drafts."""
        inputs = self._inputs.sections(ANY_SHAPE)
        slots = inputs.sample_slots[:count]
        positions = self._tables.computed.index_select(0, slots)
        logits = self._head(self.hidden[:count], slots)
        if checked:
            positions -= inputs.sample_lags[:count]
            self._ops.mask(logits, self.masks.numbers, self.masks.bits)
        return logits, slots, positions

    def _verify(self, sampled: Tensor, slots: Tensor, positions: Tensor, checked: bool) -> Tensor:
        """Verifies drafts: rolls each slot back to its first wrong draft, and rejects what was sampled after it."""
        tokens, computed, kept = self._tables.tokens, self._tables.computed, sampled
        if checked:
            accepted = sampled == tokens[slots, positions]
            computed.scatter_reduce_(0, slots, positions.masked_fill(accepted, self._capacity.context), "amin")
            kept = sampled.masked_fill(positions > computed.index_select(0, slots), REJECTED)
        tokens[slots, positions] = sampled.clamp(min=0)  # the next step may run before a NO_TOKEN is seen
        return kept

    def _prompt_logprobs(self, step: Step) -> Iterator[tuple[int, LogprobTensors]]:
        for span, position, output in locate_prompt_spans(step):
            slot = step.slots[span.row]
            query = self.sampler.queries.get(slot)
            if query is None or query.prompt_from is None:  # the span is there for other extras
                continue
            for first in range(max(0, query.prompt_from - 1 - position), span.count, LOGPROB_CHUNK):
                end = min(first + LOGPROB_CHUNK, span.count)
                token_ids = self._tables.tokens[slot, position + first + 1 : position + end + 1]
                slots = torch.full((end - first,), slot, device=self.hidden.device)
                logits = self._head(self.hidden[output + first : output + end], slots)
                yield span.row, compute_logprobs(self._ops, logits, token_ids, query)
