"""The runner of a model that generates."""

from torch import Tensor

from headrace.contract.cache import Capacity
from headrace.contract.step import Masks, Step
from headrace.drafting import Drafter, DraftModel, NgramDrafter
from headrace.models import Generative
from headrace.ops import Batch
from headrace.runner.chains import ChainDrafter
from headrace.runner.cost import add_draft_cost
from headrace.runner.draws import Draws
from headrace.runner.inputs import Shape
from headrace.runner.result import Pending
from headrace.runner.runner import ModelRunner
from headrace.sampling import Processors


class GeneratingRunner(ModelRunner):
    def __init__(
        self, model: Generative, capacity: Capacity, counts_experts: bool, draft_model: DraftModel | None,
        processors: Processors,
    ) -> None:  # fmt: skip
        super().__init__(model, capacity, counts_experts, draft_model.readers if draft_model else ())
        self.draft_model = draft_model
        self._processors = processors
        self._draws = Draws(model, self.ops, capacity, self._tables, self._inputs, processors)
        self._outputs = self._draws.hidden
        self.mask_space = self._draws.masks.space
        self._drafter: Drafter = (
            ChainDrafter(draft_model, capacity, self._tables, self._draws.sampler)
            if draft_model
            else NgramDrafter(self.ops, self._tables.tokens, self._tables.computed, capacity.drafts)
        )
        if capacity.drafts:
            self.ops.short_rows = 1 + capacity.drafts
            self.cost = add_draft_cost(self.cost, model, draft_model, self._outputs[:1])

    def warm_up(self, shapes: list[Shape]) -> None:
        super().warm_up(shapes)
        self._draws.warm_up(shapes, self._pad)
        if self.capacity.drafts:
            self._drafter.warm_up(records=bool(shapes))

    def forward(self, step: Step) -> None:
        super().forward(step)
        if step.joins:  # now that the device is busy
            self._draws.join(step.joins)

    def sample(self, step: Step, masks: Masks | None) -> Pending:
        result = self._draws(step, self._shape, masks)
        if step.proposing and result.tokens is not None:
            result.tokens = result.tokens.clone()  # it is a recording's output, and the drafter may replay another
            slots = [step.slots[row] for row in step.proposing]
            result.drafts = self._drafter.propose(slots, step.depth)
        return Pending(step, result, self._processors, self.ops.device)

    def _run_layers(self, token_ids: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        if (draft := self.draft_model) is None:
            return super()._run_layers(token_ids, batch, outputs)
        size = self.model.sizes.hidden
        tapped = self._outputs.new_empty(len(token_ids), len(draft.taps) * size)
        taps = {depth: tapped[:, index * size :][:, :size] for index, depth in enumerate(draft.taps)}
        vectors = super()._run_layers(token_ids, batch._replace(taps=taps), outputs)
        draft.follow(token_ids, tapped, batch)
        return vectors
