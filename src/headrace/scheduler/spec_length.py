"""Speculative decoding: adapts the draft length to the acceptance rate and to the cost of a step's tokens."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from headrace.contract.kv_cache import CostModel
from headrace.contract.messages import SpecStats
from headrace.contract.step import Step, StepResult
from headrace.scheduler.request import Request
from headrace.scheduler.spec_state import Acceptance

STEP_SECONDS = 5e-4  # the fixed cost of a step
PASS_SECONDS = 2e-5  # the fixed cost of a drafter's forward pass
VERIFY_OVERHEAD = 1.05  # a verify step's slowdown over plain decode, whose kernels are made for rows of one token
LEAST_GAIN = 1.01  # the speed-up that a longer draft must give


class DraftLength(NamedTuple):
    depth: int = 0  # the most for any row of a step
    price: float = 0.0  # the least chance of acceptance that pays for verifying a draft

    @classmethod
    def choose(cls, most: int, cost: CostModel, rates: Sequence[float]) -> "DraftLength":
        """Picks the depth that gives the most tokens per second, for rows with these acceptance rates."""
        rows = len(rates)
        rate, plain = sum(rates) / rows, _seconds(cost, rows)
        drafting = PASS_SECONDS + cost.draft_share * (plain - STEP_SECONDS) if cost.draft_share else 0.0
        best, best_speed, expected = 0, 1 / plain, 1.0
        for depth in range(1, most + 1):
            expected += rate**depth
            speed = expected / (VERIFY_OVERHEAD * _seconds(cost, rows * (1 + depth)) + depth * drafting)
            if speed > LEAST_GAIN * best_speed:
                best, best_speed = depth, speed
        added = VERIFY_OVERHEAD * _seconds(cost, rows * (1 + best)) - plain
        return cls(best, best_speed * added / best if best else 0.0)

    def allowed(self, acceptance: Acceptance) -> int:
        """The draft length for one row, whose acceptance rate may be lower than the others'."""
        rate = acceptance.rate
        return next((count for count in range(self.depth, 0, -1) if rate**count >= self.price), 0)


class Speculation:
    def __init__(self, most: int, cost: CostModel | None) -> None:
        """With no `cost`, the draft length is fixed at `most`."""
        self.totals = SpecStats()
        self._most = most
        self._cost = cost

    @property
    def accept_length(self) -> float:
        return 1 + self.totals.accepted / self.totals.steps if self._most and self.totals.steps else 0.0

    def length(self, running: Collection[Request]) -> DraftLength:
        if self._cost is None or not self._most:
            return DraftLength(self._most)
        rates = [request.spec.acceptance.rate for request in running] or [Acceptance().rate]
        return DraftLength.choose(self._most, self._cost, rates)

    def update(self, request: Request, row: int, step: Step, result: StepResult) -> None:
        """Counts the row's verified drafts, and keeps its new ones. Call this before its tokens are appended."""
        spec, samples = request.spec, step.samples[row]
        drafts, accepted = samples - 1, max(0, len(result.tokens[row]) - 1)
        if drafts > 0 or (samples and len(request.tokens) > request.prompt_length):
            self.totals = self.totals.plus(drafts, accepted)
            if self._most:
                spec.verified = spec.verified.plus(drafts, accepted)
            if row not in step.drafts:  # jump-forward tokens say nothing about the drafter
                spec.acceptance.observe(drafts, accepted)
        spec.drafts, spec.num_valid_drafts = result.drafts.get(row, []), result.num_valid_drafts.get(row)


def _seconds(cost: CostModel, tokens: int) -> float:
    """A step's time. Weight reads hide compute, up to a point. In an MoE, each token reads a few more experts."""
    unread = (1 - cost.used_share) ** tokens
    return STEP_SECONDS + math.hypot(cost.reading * (1 - unread), cost.sample * tokens)
