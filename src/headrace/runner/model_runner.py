"""The model runner: turns each step into a forward pass on the device, without ever waiting for it."""

from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.contract.kv_cache import CostModel, EngineLimits
from headrace.contract.kv_cache_spec import EncoderOnlyAttentionSpec, KVCacheSpec
from headrace.contract.step import Masks, PendingResult, Step
from headrace.distributed import Mesh
from headrace.models import Generative, Model, PoolingModel
from headrace.models.split_forward import aux_hidden_states, run_with_aux
from headrace.ops import MANY_TOKENS, Batch, PagedCache
from headrace.ops.transfer import upload
from headrace.runner.cost import add_draft_cost, estimate_cost
from headrace.runner.cross_attention import CrossAttentionInputs
from headrace.runner.cuda_graphs import GraphRunner, decode_shape, mixed_shape, powers_of_two
from headrace.runner.expert_load import ExpertLoad
from headrace.runner.generating import GeneratingHead
from headrace.runner.input_buffers import Sections, Shape, StepInputs
from headrace.runner.lora import LoRAManager
from headrace.runner.mm_inputs import MultiModalInputBuffers
from headrace.runner.pooling import PoolingHead
from headrace.runner.rope import ScaledRope
from headrace.runner.slot_tables import SlotTables
from headrace.sampling import Processors
from headrace.speculative import DraftModel

Head = GeneratingHead | PoolingHead


class ModelRunner:
    """`forward` runs the model's layers, and `sample` runs its head on the vectors that they leave."""

    cost: CostModel
    mask_space: NDArray[np.int32] = np.empty((0, 0), np.int32)
    _shape: Shape  # of the pass that is to be sampled

    def __init__(
        self,
        model: Generative | PoolingModel,
        capacity: EngineLimits,
        *,
        draft_model: DraftModel | None,
        processors: Processors,
        counts_experts: bool,
        mesh: Mesh,
    ) -> None:
        self.model = model
        self.ops = ops = model.ops
        self.capacity = capacity
        self.adapters: LoRAManager | None = None  # set before any pass
        self.draft_model = draft_model
        self.kv_layers = [*model.own_kv_layers, *(draft_model.kv_layers if draft_model else ())]
        self._tables = SlotTables(ops, capacity, isinstance(model, PoolingModel) and model.pooling.has_types)
        self._inputs = StepInputs(ops, capacity)
        self._mm_inputs = MultiModalInputBuffers(model, capacity, model.media) if model.media else None
        self._cross_inputs = CrossAttentionInputs(model, capacity, self._tables) if capacity.cross_pages else None
        self._rope = self._draft_rope = None
        if model.length_scaling:
            self._rope = ScaledRope(model.own_kv_layers, self._tables.rope_lengths, capacity.context)
            if draft_model:
                self._draft_rope = ScaledRope(draft_model.kv_layers, self._tables.rope_lengths, capacity.context)
        self._graphs = GraphRunner(ops, self._run_model, model.capturable)
        # Steps without items to cross-attend to skip those layers, so the others have graphs of their own.
        self._cross_graphs = GraphRunner(ops, partial(self._run_model, cross_attends=True))
        self._expert_load = ExpertLoad(model, ops, capacity.step_tokens)
        self._counts_experts = counts_experts
        self._aux_layers = draft_model.aux_layers if draft_model else ()
        self._init_kv_caches()
        self._head = self._build_head(processors, mesh)

    def forward(self, step: Step) -> None:
        self.ops.adjust_threads()
        shape = self._shape = self._graphs.fit(Shape.of(step))
        self._write_inputs(step, shape)
        self._run_pass(step, shape)
        if step.new_requests and isinstance(self._head, GeneratingHead):  # now that the device is busy
            self._head.add_requests(step.new_requests)

    def sample(self, step: Step, masks: Masks | None) -> PendingResult:
        assert self._head is not None
        if self._counts_experts:
            self._expert_load.count(sum(step.query_lens), step.outputs)
        return self._head.sample(step, self._shape, masks)

    def expert_load(self) -> dict[int, list[int]]:
        return self._expert_load.read()

    def warm_up(self, shapes: list[Shape]) -> None:
        """Captures `shapes`, and runs every other kernel that a step could need, all on nothing but padding."""
        capacity, graph_runners = self.capacity, self._graph_runners()
        for each in graph_runners:
            each.capture_at_startup(shapes, self._pad)
        # Kernels are chosen by powers of two of the tokens, and by whether rows are few.
        warm_up_shapes = [
            mixed_shape(tokens, capacity) for tokens in powers_of_two(min(capacity.step_tokens, MANY_TOKENS))
        ]
        if capacity.drafts:  # and then by whether any row has several
            warm_up_shapes.append(decode_shape(min(capacity.slots, capacity.step_tokens)))
        warm_up_shapes.append(mixed_shape(capacity.step_tokens, capacity)._replace(rows=1))
        for shape in map(self._graphs.fit, warm_up_shapes):
            if shape not in shapes:
                self._pad(shape)
                for each in graph_runners:
                    each.run(shape)
        if self._cross_inputs:
            self._cross_inputs.warm_up()
        if isinstance(self._head, GeneratingHead):
            self._head.warm_up(shapes, self._pad)

    def _graph_runners(self) -> list[GraphRunner]:
        return [self._graphs, self._cross_graphs] if self._cross_inputs else [self._graphs]

    def _write_inputs(self, step: Step, shape: Shape) -> None:
        changes = self._tables.changes(step)
        # Not within the pass, if a new request has a long prompt, or encoder outputs that are stored before it.
        if changes.shape[1] > shape.changes or (self._cross_inputs and step.new_requests):
            self._tables.apply(*upload(changes, np.int64, self.ops.device))
            changes = changes[:, :0]
        self._inputs.write(step, shape, changes)
        if self.adapters:
            self.adapters.write(step)
        if self._mm_inputs:
            self._mm_inputs.write(step, shape.tokens)
        if self._cross_inputs:
            self._cross_inputs.write(step, shape.tokens)

    def _run_pass(self, step: Step, shape: Shape) -> None:
        if self._cross_inputs and self._cross_inputs.active:
            self._cross_graphs.run(shape)
        else:
            self._graphs.run(shape)

    def _run_model(self, shape: Shape, cross_attends: bool = False) -> Tensor:
        """Runs under graph capture, so all that changes from step to step must come from device memory."""
        assert self._head is not None
        token_ids, draft_batch, batch = self._read_inputs(shape, cross_attends)
        outputs = self._inputs.sections(shape).outputs
        if self._aux_layers:
            assert isinstance(self.model, Model)
            aux_hidden = self._head.vectors.new_empty(shape.tokens, len(self._aux_layers) * self.model.sizes.hidden)
            aux = aux_hidden_states(self._aux_layers, aux_hidden)
            vectors = run_with_aux(self.model, token_ids, batch, outputs, aux)
        else:
            aux_hidden = self._head.vectors[:0]
            vectors = self.model.run(token_ids, batch, outputs)
        return self._end_pass(vectors, token_ids, draft_batch, aux_hidden, shape)

    def _read_inputs(self, shape: Shape, cross_attends: bool) -> tuple[Tensor, Batch, Batch]:
        """The step's token ids, the drafter's batch and the model's."""
        inputs = self._inputs.sections(shape)
        self._tables.apply(inputs.change_indices, inputs.change_values)
        token_ids, positions = self._read_tokens(inputs)
        batch = draft_batch = self._inputs.batch(token_ids, positions, shape)
        if self._mm_inputs:
            batch = self._mm_inputs.add_to(batch)
        if self._cross_inputs and cross_attends:
            batch = batch._replace(cross_attn=self._cross_inputs.metadata(batch))
        if self._rope:
            batch = self._rope.add_to(batch)
        if self._tables.has_token_types:
            batch = batch._replace(token_types=self._tables.read_token_types(batch.slots, positions))
        return token_ids, draft_batch, batch

    def _read_tokens(self, inputs: Sections) -> tuple[Tensor, Tensor]:
        """The ids and positions of the step's tokens, which count as computed from here on."""
        tables = self._tables
        positions = tables.computed.index_select(0, inputs.token_slots).add_(inputs.token_offsets)
        token_ids = tables.read_tokens(inputs.token_slots, positions, inputs.token_drafts)
        tables.computed.index_add_(0, inputs.row_slots, inputs.row_counts)
        return token_ids, positions

    def _end_pass(
        self, vectors: Tensor, token_ids: Tensor, draft_batch: Batch, aux_hidden: Tensor, shape: Shape
    ) -> Tensor:
        """Fills the drafter's KV cache, and leaves the model's `vectors` for the head."""
        assert self._head is not None
        if self.draft_model:
            self.draft_model.extend(
                token_ids, aux_hidden, self._draft_rope.add_to(draft_batch) if self._draft_rope else draft_batch
            )
        return self._head.vectors[: shape.outputs].copy_(vectors)

    def _build_head(self, processors: Processors, mesh: Mesh) -> Head | None:
        """Also measures `cost`, which the head is part of."""
        model, capacity = self.model, self.capacity
        self.cost = estimate_cost(model, self.ops, capacity.step_tokens)
        if isinstance(model, PoolingModel):
            return PoolingHead(model, capacity)
        head = GeneratingHead(
            model,
            capacity,
            tables=self._tables,
            inputs=self._inputs,
            processors=processors,
            tp_group=mesh.attn_tp_group,
            draft_model=self.draft_model,
            draft_rope=self._draft_rope,
        )
        self.mask_space = head.mask_space
        if capacity.drafts:
            self.cost = add_draft_cost(self.cost, model, self.draft_model, head.vectors[:1])
        return head

    def _pad(self, shape: Shape) -> None:
        self._inputs.write(Step(slots=[], query_lens=[], samples=[], ends=[]), shape)

    def _init_kv_caches(self) -> None:
        capacity = self.capacity
        rotaries = {layer.rotary for layer in self.kv_layers if layer.rotary}
        rope_caches = {rotary: rotary.rope_cache(capacity.context, self.ops.device) for rotary in rotaries}

        def new_cache(spec: KVCacheSpec) -> PagedCache:
            table = self._tables.pages[capacity.index(spec.group)]
            return self.ops.new_cache(spec.layout, capacity.pool(spec.group) + 1, capacity.page_size, table)

        scratch = cache(new_cache)
        for layer in self.kv_layers:
            is_scratch = isinstance(layer.spec, EncoderOnlyAttentionSpec)
            layer.cache = scratch(layer.spec) if is_scratch else new_cache(layer.spec)
            if layer.rotary:
                layer.rope_cache = rope_caches[layer.rotary]
