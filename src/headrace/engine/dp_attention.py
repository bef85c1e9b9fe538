"""DP attention: presents the runners of all its ranks to the loop as one."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from headrace.contract.dp_attention import DPStep, DPStepResult
from headrace.contract.step import Masks, PendingResult, Runner, Step, StepResult


class PendingDPResult(NamedTuple):
    ranks: list[PendingResult | None]  # None for a rank that had no rows

    def ready(self) -> bool:
        return all(pending is None or pending.ready() for pending in self.ranks)

    def wait(self) -> DPStepResult:
        return DPStepResult.join([StepResult(tokens=[]) if each is None else each.wait() for each in self.ranks])


class DPExecutor:
    """Rank 0 always goes last: it runs in this process, and may block on the others."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self._runners = runners
        samples, words = runners[0].mask_space.shape
        self.mask_space = np.empty((len(runners) * samples, words), np.int32)

    def forward(self, step: Step) -> None:
        assert isinstance(step, DPStep)
        for rank in reversed(range(len(self._runners))):
            self._runners[rank].forward(step.ranks[rank])

    def sample(self, step: Step, masks: Masks | None) -> PendingDPResult:
        assert isinstance(step, DPStep)
        firsts = list(accumulate((sum(each.samples) for each in step.ranks), initial=0))
        pending: list[PendingResult | None] = [None] * len(self._runners)
        for rank in reversed(range(len(self._runners))):
            runner, own_step = self._runners[rank], step.ranks[rank]
            if own_step.slots:
                own_masks = _copy_masks(masks, range(firsts[rank], firsts[rank + 1]), runner) if masks else None
                pending[rank] = runner.sample(own_step, own_masks)
        return PendingDPResult(pending)

    def expert_load(self) -> dict[int, list[int]]:
        loads = [runner.expert_load() for runner in self._runners]
        return {layer: np.sum([load[layer] for load in loads], axis=0).tolist() for layer in loads[0]}


def _copy_masks(masks: Masks, samples: range, runner: Runner) -> Masks | None:
    """Copies the masks of a rank's `samples` to its runner."""
    first, end = bisect_left(masks.samples, samples.start), bisect_left(masks.samples, samples.stop)
    if first == end:
        return None
    bits = runner.mask_space[: end - first]
    bits[:] = masks.bits[first:end]
    return Masks([sample - samples.start for sample in masks.samples[first:end]], bits)
