"""Drafters guess the next tokens. A guess only saves steps: verifying it is sampling, so the text never changes."""

from collections.abc import Callable, Mapping

from headrace.drafting.drafter import Drafter
from headrace.drafting.ngram import NgramDrafter

DRAFTERS: Mapping[str, Callable[[int], Drafter]] = {"NGRAM": NgramDrafter}
"""By the name that --speculative-algorithm gives. Each is made from the number of drafts that it is to propose."""

__all__ = ["DRAFTERS", "Drafter"]
