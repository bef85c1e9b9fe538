"""Decides how long drafts are, from how many have been accepted and from what a step's tokens cost."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from headrace.contract.kv_cache import CostModel
from headrace.contract.messages import SpecStats
from headrace.scheduler.request import Request
from headrace.scheduler.spec_acceptance import Acceptance

STEP_SECONDS = 5e-4  # what even the smallest step takes,
PASS_SECONDS = 2e-5  # and the smallest pass of a drafter
VERIFYING = 1.05  # against a plain step, whose kernels are made for rows of one token
LEAST_GAIN = 1.01  # for which a longer draft is preferred


class DraftLength(NamedTuple):
    depth: int = 0  # the most for any row of a step
    price: float = 0.0  # the least chance of acceptance that pays for verifying a draft

    @classmethod
    def choose(cls, most: int, cost: CostModel, rates: Sequence[float]) -> "DraftLength":
        """The depth that gives the most tokens a second, to rows with those rates of acceptance."""
        rows = len(rates)
        rate, plain = sum(rates) / rows, _seconds(cost, rows)
        drafting = PASS_SECONDS + cost.draft_share * (plain - STEP_SECONDS) if cost.draft_share else 0.0
        best, best_speed, expected = 0, 1 / plain, 1.0
        for depth in range(1, most + 1):
            expected += rate**depth
            speed = expected / (VERIFYING * _seconds(cost, rows * (1 + depth)) + depth * drafting)
            if speed > LEAST_GAIN * best_speed:
                best, best_speed = depth, speed
        added = VERIFYING * _seconds(cost, rows * (1 + best)) - plain
        return cls(best, best_speed * added / best if best else 0.0)

    def allowed(self, acceptance: Acceptance) -> int:
        """For one row, whose drafts may be worse than the others'."""
        rate = acceptance.rate
        return next((count for count in range(self.depth, 0, -1) if rate**count >= self.price), 0)


class Speculation:
    def __init__(self, most: int, cost: CostModel | None) -> None:
        """With no `cost`, every draft has the `most` tokens."""
        self.totals = SpecStats()
        self._most = most
        self._cost = cost

    @property
    def accept_length(self) -> float:
        return 1 + self.totals.accepted / self.totals.steps if self._most and self.totals.steps else 0.0

    def length(self, running: Collection[Request]) -> DraftLength:
        if self._cost is None or not self._most:
            return DraftLength(self._most)
        rates = [request.acceptance.rate for request in running] or [Acceptance().rate]
        return DraftLength.choose(self._most, self._cost, rates)

    def count(self, request: Request, samples: int, tokens: int, forced: bool) -> None:
        """Call this before the row's tokens are committed. Drafts that a grammar `forced` say nothing of the rest."""
        drafts, accepted = samples - 1, max(0, tokens - 1)
        if drafts > 0 or (self._most and samples and len(request.tokens) > request.prompt_length):
            self.totals = self.totals.plus(drafts, accepted)
            if self._most:
                request.verified = request.verified.plus(drafts, accepted)
            if not forced:
                request.acceptance.observe(drafts, accepted)


def _seconds(cost: CostModel, tokens: int) -> float:
    """Reading weights hides arithmetic, up to a point. Each further token meets a few experts that no other has."""
    unread = (1 - cost.used_share) ** tokens
    return STEP_SECONDS + math.hypot(cost.reading * (1 - unread), cost.sample * tokens)
