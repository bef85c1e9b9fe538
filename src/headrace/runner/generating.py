"""The model runner for generation: the forward pass, then sampling, then draft proposal."""

from headrace.contract.kv_cache import EngineLimits
from headrace.contract.step import Masks, Step
from headrace.distributed import Mesh
from headrace.models import Generative
from headrace.runner.cost import add_draft_cost
from headrace.runner.draft_proposer import ModelDrafter
from headrace.runner.input_buffers import Shape
from headrace.runner.model_runner import ModelRunner
from headrace.runner.result import Pending
from headrace.runner.sample import SampleRunner
from headrace.sampling import Processors
from headrace.speculative import Drafter, DraftModel, NgramDrafter


class GeneratingRunner(ModelRunner):
    def __init__(
        self, model: Generative, capacity: EngineLimits, counts_experts: bool, draft_model: DraftModel | None,
        processors: Processors, mesh: Mesh,
    ) -> None:  # fmt: skip
        super().__init__(model, capacity, counts_experts, mesh, draft_model)
        self._processors = processors
        self._sample_runner = SampleRunner(
            model, self.ops, capacity, self._tables, self._inputs, processors, mesh.shards
        )
        self._outputs = self._sample_runner.hidden
        self.mask_space = self._sample_runner.masks.space
        self._drafter: Drafter = (
            ModelDrafter(draft_model, capacity, self._tables, self._sample_runner.sampler, self._draft_rope)
            if draft_model
            else NgramDrafter(self.ops, self._tables.tokens, self._tables.computed, capacity.drafts)
        )
        if capacity.drafts:
            self.cost = add_draft_cost(self.cost, model, draft_model, self._outputs[:1])

    def warm_up(self, shapes: list[Shape]) -> None:
        super().warm_up(shapes)
        self._sample_runner.warm_up(shapes, self._pad)
        if self.capacity.drafts:
            self._drafter.warm_up(capture=bool(shapes))

    def forward(self, step: Step) -> None:
        super().forward(step)
        if step.new_requests:  # now that the device is busy
            self._sample_runner.join(step.new_requests)

    def sample(self, step: Step, masks: Masks | None) -> Pending:
        self._finish(step)
        result = self._sample_runner(step, self._shape, masks)
        if step.proposing and result.tokens is not None:
            result.tokens = result.tokens.clone()  # it is a graph's output, and the drafter may replay another
            slots = [step.slots[row] for row in step.proposing]
            result.drafts = self._drafter.propose(slots, step.depth)
        return Pending(step, result, self._processors, self.ops.device)
