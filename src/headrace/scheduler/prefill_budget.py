"""A time budget for chunked prefill, so that a long prompt does not stall the requests that are decoding."""

import math

from headrace.contract.kv_cache import CostModel

STEP_SECONDS = 0.09  # of prefill, in a step that also decodes
LEAST_TOKENS = 256  # in smaller chunks, too much of the time goes to reading the weights


class PrefillBudget:
    """What is left of one step's time."""

    def __init__(self, cost: CostModel | None) -> None:
        """With no `cost`, there is no limit."""
        self.spent = False
        self._cost = cost
        self._seconds = STEP_SECONDS
        self._owed = LEAST_TOKENS

    def grant(self, start: int, wanted: int) -> int:
        """Returns how many tokens from position `start` fit, from 1 to `wanted`, and charges their time."""
        if self._cost is None:
            return wanted
        # n tokens take first * n + pair * n² / 2.
        first, pair = self._cost.token + self._cost.pair * start, self._cost.pair
        fitting = int(2 * self._seconds / (first + math.sqrt(first * first + 2 * pair * self._seconds)))
        allowed = max(fitting, self._owed, 1)
        self.spent = allowed <= wanted
        self._seconds = 0.0 if self.spent else max(0.0, self._seconds - wanted * (first + pair * wanted / 2))
        self._owed = 0 if self.spent else self._owed - wanted
        return min(allowed, wanted)
