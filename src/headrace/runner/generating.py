"""The head of a model that generates: sampling, then draft proposal."""

from collections.abc import Callable, Sequence

from headrace.contract.kv_cache import EngineLimits
from headrace.contract.step import Masks, NewRequest, Step
from headrace.distributed import Group
from headrace.models import Generative
from headrace.runner.draft_proposer import ModelDrafter
from headrace.runner.input_buffers import Shape, StepInputs
from headrace.runner.result import Pending
from headrace.runner.rope import ScaledRope
from headrace.runner.sample import SampleRunner
from headrace.runner.slot_tables import SlotTables
from headrace.sampling import Processors
from headrace.speculative import Drafter, DraftModel, NgramDrafter


class GeneratingHead:
    def __init__(
        self,
        model: Generative,
        capacity: EngineLimits,
        *,
        tables: SlotTables,
        inputs: StepInputs,
        processors: Processors,
        tp_group: Group | None,
        draft_model: DraftModel | None,
        draft_rope: ScaledRope | None,
    ) -> None:
        self._ops = ops = model.ops
        self._drafts = capacity.drafts
        self._processors = processors
        self._sample_runner = SampleRunner(model, ops, capacity, tables, inputs, processors, tp_group)
        self.vectors = self._sample_runner.hidden  # [step tokens, hidden]: where a pass leaves its outputs
        self.mask_space = self._sample_runner.masks.space
        self._drafter: Drafter = (
            ModelDrafter(draft_model, capacity, tables, self._sample_runner.sampler, draft_rope)
            if draft_model
            else NgramDrafter(ops, tables.tokens, tables.computed, capacity.drafts)
        )

    def warm_up(self, shapes: list[Shape], prepare: Callable[[Shape], None]) -> None:
        self._sample_runner.warm_up(shapes, prepare)
        if self._drafts:
            self._drafter.warm_up(capture=bool(shapes))

    def add_requests(self, new_requests: Sequence[NewRequest]) -> None:
        self._sample_runner.add_requests(new_requests)

    def sample(self, step: Step, shape: Shape, masks: Masks | None) -> Pending:
        result = self._sample_runner(step, shape, masks)
        if step.proposing and result.tokens is not None:
            result.tokens = result.tokens.clone()  # it is a graph's output, and the drafter may replay another
            slots = [step.slots[row] for row in step.proposing]
            result.drafts = self._drafter.propose(slots, step.depth)
        return Pending(step, result, self._processors, self._ops.device)
