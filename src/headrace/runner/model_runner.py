"""The model runner: turns each step into a forward pass on the device, without ever waiting for it."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.contract.kv_cache import CostModel, EngineLimits, KVCacheSpec
from headrace.contract.step import Masks, PendingResult, Step
from headrace.distributed import Mesh
from headrace.models import Model, Runnable
from headrace.ops import MANY_TOKENS, Batch, PagedCache
from headrace.ops.transfer import upload
from headrace.runner.cost import estimate_cost
from headrace.runner.cuda_graphs import GraphRunner, decode_shape, mixed_shape, powers_of_two
from headrace.runner.expert_load import ExpertLoad
from headrace.runner.input_buffers import Shape, StepInputs
from headrace.runner.lora import LoRAManager
from headrace.runner.mm_inputs import MultiModalInputBuffers
from headrace.runner.pipeline import PipelineStage
from headrace.runner.rope import ScaledRope
from headrace.runner.slot_tables import SlotTables
from headrace.speculative import DraftModel


class ModelRunner:
    """The forward pass. What follows it depends on the model's head, which only the first stage of a pipeline has."""

    cost: CostModel
    mask_space: NDArray[np.int32] = np.empty((0, 0), np.int32)
    _outputs: Tensor  # where a pass leaves its vectors
    _shape: Shape  # of that pass

    def __init__(
        self,
        model: Runnable,
        capacity: EngineLimits,
        counts_experts: bool,
        mesh: Mesh,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.model = model
        self.ops = ops = model.ops
        self.capacity = capacity
        self.adapters: LoRAManager | None = None  # set before any pass
        self._has_head = mesh.place.stage == 0
        self.draft_model = draft_model if self._has_head else None
        self.kv_layers = [*model.own_kv_layers, *(self.draft_model.kv_layers if self.draft_model else ())]
        self._tables = SlotTables(ops, capacity)
        self._inputs = StepInputs(ops, capacity)
        self._mm_inputs = MultiModalInputBuffers(model, capacity, model.media) if model.media else None
        self._rope = self._draft_rope = None
        if model.length_scaling:
            self._rope = ScaledRope(model.own_kv_layers, self._tables.rope_lengths, capacity.context)
            if self.draft_model:
                self._draft_rope = ScaledRope(self.draft_model.kv_layers, self._tables.rope_lengths, capacity.context)
        self._graphs = GraphRunner(ops, self._run_model, model.capturable)
        self._pipeline_end_graphs = GraphRunner(ops, self._end_pipeline)
        self._expert_load = ExpertLoad(model, ops, capacity.step_tokens)
        self._counts_experts = counts_experts
        self._aux_layers = draft_model.aux_layers if draft_model else ()
        self._stage = None
        if mesh.layout.stages > 1:
            assert isinstance(model, Model)
            self._stage = PipelineStage(model, mesh, capacity.step_tokens, self._aux_layers)
        self._init_kv_caches()
        ops.short_rows = 1 + capacity.drafts
        if self._has_head:
            self.cost = estimate_cost(model, ops, capacity.step_tokens)

    def sample(self, step: Step, masks: Masks | None) -> PendingResult:
        raise NotImplementedError("This rank has no head.")

    def warm_up(self, shapes: list[Shape]) -> None:
        """Captures `shapes`, and runs every other kernel that a step could need, all on nothing but padding."""
        capacity = self.capacity
        graph_runners = [self._graphs, self._pipeline_end_graphs] if self._stage and self._has_head else [self._graphs]
        for each in graph_runners:
            each.capture_at_startup(shapes, self._pad)
        # Kernels are chosen by powers of two of the tokens, and by whether rows are few.
        warm_up_shapes = [
            mixed_shape(tokens, capacity) for tokens in powers_of_two(min(capacity.step_tokens, MANY_TOKENS))
        ]
        if capacity.drafts:  # and then by whether any row has several
            warm_up_shapes.append(decode_shape(min(capacity.slots, capacity.step_tokens)))
        for shape in map(
            self._graphs.fit, (*warm_up_shapes, mixed_shape(capacity.step_tokens, capacity)._replace(rows=1))
        ):
            if shape not in shapes:
                self._pad(shape)
                for each in graph_runners:
                    each.run(shape)

    def forward(self, step: Step) -> None:
        self.ops.adjust_threads()
        shape = self._shape = self._graphs.fit(Shape.of(step))
        changes = self._tables.changes(step)
        if changes.shape[1] > shape.changes:  # a new request has a long prompt
            self._tables.apply(*upload(changes, np.int64, self.ops.device))
            changes = changes[:, :0]
        self._inputs.write(step, shape, changes)
        if self.adapters:
            self.adapters.write(step)
        if self._mm_inputs:
            self._mm_inputs.write(step, shape.tokens)
        if self._stage and not self._has_head:
            self._stage.receive(sum(step.query_lens), shape.tokens)
        if self._mm_inputs and self._mm_inputs.cross_attn:
            self._run_model(shape)
        else:
            self._graphs.run(shape)
        if self._stage:
            self._stage.send(sum(step.query_lens))

    def expert_load(self) -> dict[int, list[int]]:
        return self._expert_load.read()

    def _finish(self, step: Step) -> None:
        """Afterwards the step's vectors are in `_outputs`. In a pipeline, later steps have gone in meanwhile."""
        if self._stage:
            shape = self._shape = self._graphs.fit(Shape.of(step))
            self._inputs.write(step, shape)
            self._stage.receive(sum(step.query_lens), shape.tokens)
            self._pipeline_end_graphs.run(shape)
        if self._counts_experts:
            self._expert_load.count(sum(step.query_lens), step.outputs)

    def _run_model(self, shape: Shape) -> Tensor:
        """Runs under graph capture, so all that changes from step to step must come from device memory."""
        tables, inputs = self._tables, self._inputs.sections(shape)
        tables.apply(inputs.change_indices, inputs.change_values)
        if self._stage and not self._has_head:
            token_ids, positions = self._stage.tokens(shape.tokens)
        else:
            positions = tables.computed.index_select(0, inputs.token_slots).add_(inputs.token_offsets)
            token_ids = tables.read_tokens(inputs.token_slots, positions, inputs.token_drafts)
            tables.computed.index_add_(0, inputs.row_slots, inputs.row_counts)
        batch = draft_batch = inputs.batch(token_ids, positions, shape)
        if self._mm_inputs:
            batch = self._mm_inputs.add_to(batch)
        if self._rope:
            batch = self._rope.add_to(batch)
        if self._stage:
            return self._stage.run(token_ids, batch)
        size = len(self._aux_layers) * self.model.sizes.hidden
        aux_hidden = self._outputs.new_empty(shape.tokens, size) if size else self._outputs[:0]
        return self._run_to_outputs(token_ids, draft_batch, batch, aux_hidden, shape)

    def _end_pipeline(self, shape: Shape) -> Tensor:
        """Runs under graph capture."""
        assert self._stage is not None
        token_ids, positions = self._stage.tokens(shape.tokens)
        batch = self._inputs.sections(shape).batch(token_ids, positions, shape)
        return self._run_to_outputs(token_ids, batch, *self._stage.returned(batch), shape)

    def _run_to_outputs(
        self, token_ids: Tensor, draft_batch: Batch, batch: Batch, aux_hidden: Tensor, shape: Shape
    ) -> Tensor:
        """`batch` is the model's, and `draft_batch` the drafter's."""
        vectors = self.model.run(
            token_ids, batch.with_aux_hidden_states(self._aux_layers, aux_hidden), self._inputs.sections(shape).outputs
        )
        if self.draft_model:
            self.draft_model.extend(
                token_ids, aux_hidden, self._draft_rope.add_to(draft_batch) if self._draft_rope else draft_batch
            )
        return self._outputs[: shape.outputs].copy_(vectors)

    def _pad(self, shape: Shape) -> None:
        self._inputs.write(Step(slots=[], query_lens=[], samples=[], ends=[]), shape)

    def _init_kv_caches(self) -> None:
        capacity = self.capacity
        rotaries = {layer.rotary for layer in self.kv_layers}
        rope_caches = {rotary: rotary.rotation(capacity.context, self.ops.device) for rotary in rotaries}

        def new_cache(spec: KVCacheSpec) -> PagedCache:
            table = self._tables.pages[capacity.windows.index(spec.window)]
            return self.ops.new_cache(spec, capacity.pool(spec.window) + 1, capacity.page_size, table)

        scratch = cache(new_cache)
        for layer in self.kv_layers:
            layer.cache = (scratch if layer.spec.bidirectional else new_cache)(layer.spec)
            layer.rotation = rope_caches[layer.rotary]
