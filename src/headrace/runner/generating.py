"""The runner of a model that generates."""

import numpy as np
import torch
from torch import Tensor

from headrace.contract.cache import Capacity
from headrace.contract.step import Masks, Step
from headrace.drafting import Drafter
from headrace.models import Generative
from headrace.ops.transfer import upload
from headrace.runner.draws import Draws
from headrace.runner.inputs import Shape
from headrace.runner.result import Pending
from headrace.runner.runner import ModelRunner
from headrace.sampling import Processors


class GeneratingRunner(ModelRunner):
    def __init__(
        self, model: Generative, capacity: Capacity, counts_experts: bool, drafter: Drafter | None,
        processors: Processors,
    ) -> None:  # fmt: skip
        super().__init__(model, capacity, counts_experts)
        self._drafter = drafter
        self._processors = processors
        self._draws = Draws(model, self.ops, capacity, self._tables, self._inputs, processors)
        self._outputs = self._draws.hidden
        self.mask_space = self._draws.masks.space

    def warm_up(self, shapes: list[Shape]) -> None:
        super().warm_up(shapes)
        self._draws.warm_up(shapes, self._pad)

    def forward(self, step: Step) -> None:
        super().forward(step)
        if step.joins:  # now that the device is busy
            self._draws.join(step.joins)

    def sample(self, step: Step, masks: Masks | None) -> Pending:
        result = self._draws(step, self._shape, masks)
        if self._drafter and result.tokens is not None:
            result.drafts = self._draft(self._drafter, step)
        return Pending(step, result, self._processors, self.ops.device)

    def _draft(self, drafter: Drafter, step: Step) -> Tensor:
        tables, device = self._tables, self.ops.device
        sampled = [slot for slot, samples in zip(step.slots, step.samples, strict=True) if samples]
        slots = upload(sampled, np.int64, device)
        lengths = tables.computed[slots] + 1
        drafts, promising = drafter.propose(tables.tokens[slots, : max(step.ends) + 1], lengths)
        tables.tokens[slots[:, None], lengths[:, None] + torch.arange(self.capacity.drafts, device=device)] = drafts
        return torch.cat([promising[:, None], drafts], dim=1)
