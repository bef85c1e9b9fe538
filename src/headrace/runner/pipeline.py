"""Pipeline parallelism. The stages form a ring, so a step returns to the first, which has the head and the drafter."""

from itertools import accumulate

import torch
from torch import Tensor

from headrace.contract.kv_cache import EngineLimits
from headrace.contract.step import Masks, PendingResult, Step
from headrace.distributed import Mesh
from headrace.models import Generative, Model, PoolingModel
from headrace.models.split_forward import aux_hidden_states, finish, run_layers
from headrace.ops import Batch
from headrace.ops.sizes import round_up
from headrace.runner.cuda_graphs import GraphRunner
from headrace.runner.input_buffers import Sections, Shape
from headrace.runner.model_runner import Head, ModelRunner
from headrace.sampling import Processors
from headrace.speculative import DraftModel

ALIGNMENT = 16  # bytes


class PipelineRunner(ModelRunner):
    """The model runner of one stage. `forward` runs the stage's layers, and sends their output on to the next."""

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
        assert isinstance(model, Model)
        self._first = mesh.coords.pp_rank == 0
        super().__init__(
            model,
            capacity,
            draft_model=draft_model if self._first else None,
            processors=processors,
            counts_experts=counts_experts,
            mesh=mesh,
        )
        self._stage = PipelineStage(model, mesh, capacity.step_tokens, draft_model.aux_layers if draft_model else ())
        self._return_graphs = GraphRunner(self.ops, self._run_returned)

    def sample(self, step: Step, masks: Masks | None) -> PendingResult:
        """Only on the first stage. Later steps have gone in meanwhile, so this one's inputs are written again."""
        shape = self._shape = self._graphs.fit(Shape.of(step))
        self._inputs.write(step, shape)
        self._stage.receive(sum(step.query_lens), shape.tokens)
        self._return_graphs.run(shape)
        return super().sample(step, masks)

    def _build_head(self, processors: Processors, mesh: Mesh) -> Head | None:
        return super()._build_head(processors, mesh) if self._first else None

    def _graph_runners(self) -> list[GraphRunner]:
        return [*super()._graph_runners(), self._return_graphs] if self._first else super()._graph_runners()

    def _run_pass(self, step: Step, shape: Shape) -> None:
        tokens = sum(step.query_lens)
        if not self._first:
            self._stage.receive(tokens, shape.tokens)
        super()._run_pass(step, shape)
        self._stage.send(tokens)

    def _run_model(self, shape: Shape, cross_attends: bool = False) -> Tensor:
        """Runs under graph capture."""
        token_ids, _, batch = self._read_inputs(shape, cross_attends)
        return self._stage.run(token_ids, batch)

    def _read_tokens(self, inputs: Sections) -> tuple[Tensor, Tensor]:
        return super()._read_tokens(inputs) if self._first else self._stage.tokens(len(inputs.token_slots))

    def _run_returned(self, shape: Shape) -> Tensor:
        """Takes a step that has been through all stages up to the head. Runs under graph capture."""
        token_ids, positions = self._stage.tokens(shape.tokens)
        batch = self._inputs.batch(token_ids, positions, shape)
        vectors, aux_hidden = self._stage.finish(batch, self._inputs.sections(shape).outputs)
        return self._end_pass(vectors, token_ids, batch, aux_hidden, shape)


class PipelineStage:
    """Everything that is sent between stages lies in one buffer, with a row for each token."""

    def __init__(self, model: Model, mesh: Mesh, step_tokens: int, aux_layers: tuple[int, ...]) -> None:
        assert mesh.prev_stage and mesh.next_stage
        self._first = mesh.coords.pp_rank == 0
        self._model = model
        self._prev_stage, self._next_stage = mesh.prev_stage, mesh.next_stage
        hidden, dtype = model.sizes.hidden, model.ops.activation_dtype
        parts = [
            (torch.int64, 1),
            (torch.int32, 1),
            (dtype, model.decoder.streams * hidden),
            (dtype, len(aux_layers) * hidden),
            *((torch.int32, each.routes) for each in model.layer_moes.values()),
        ]
        *firsts, width = accumulate((round_up(dtype.itemsize * count, ALIGNMENT) for dtype, count in parts), initial=0)
        self._buffer = model.ops.zeros((step_tokens, width), torch.uint8)
        self._positions, self._token_ids, self._residual, self._aux_hidden, *topk_ids = (
            self._buffer.view(dtype)[:, first // dtype.itemsize :][:, :count]
            for first, (dtype, count) in zip(firsts, parts, strict=True)
        )
        self._topk_ids = dict(zip(model.layer_moes, topk_ids, strict=True))
        self._aux_layers = aux_layers

    def receive(self, tokens: int, padded: int) -> None:
        if tokens:
            self._prev_stage.receive(self._buffer[:tokens])
        self._buffer[tokens:padded].zero_()

    def send(self, tokens: int) -> None:
        if tokens:
            self._next_stage.send(self._buffer[:tokens])

    def tokens(self, count: int) -> tuple[Tensor, Tensor]:
        """The ids and the positions that have arrived. Only the first stage knows which drafts were rejected."""
        return _contiguous_copy(self._token_ids[:count, 0]), _contiguous_copy(self._positions[:count, 0])

    def run(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Runs under graph capture."""
        model, decoder, count = self._model, self._model.decoder, len(token_ids)
        if self._first:
            self._token_ids[:count, 0].copy_(token_ids)
            self._positions[:count, 0].copy_(batch.positions)
        aux = aux_hidden_states(self._aux_layers, self._aux_hidden[:count])
        with model.selection.of(batch.slots):
            residual = decoder.embed(token_ids, batch) if self._first else _contiguous_copy(self._residual[:count])
            self._residual[:count].copy_(run_layers(decoder, decoder.own_layers, residual, batch, aux))
        for layer, moe in model.layer_moes.items():
            if layer in decoder.own_layers:
                self._topk_ids[layer][:count].copy_(moe.topk_ids[:count])
        return self._buffer

    def finish(self, batch: Batch, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Back on the first stage: the model's vectors, and the drafter's hidden states. Runs under graph capture."""
        count = len(batch.slots)
        for layer, moe in self._model.layer_moes.items():
            moe.topk_ids[:count].copy_(self._topk_ids[layer][:count])
        residual, aux_hidden = _contiguous_copy(self._residual[:count]), _contiguous_copy(self._aux_hidden[:count])
        aux = aux_hidden_states(self._aux_layers, aux_hidden)
        return finish(self._model, residual, batch, outputs, aux), aux_hidden


def _contiguous_copy(part: Tensor) -> Tensor:
    """`contiguous` would leave a single row where it is."""
    return part.clone(memory_format=torch.contiguous_format)
