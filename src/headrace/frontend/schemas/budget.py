"""A step budget in proportion to a JSON Schema's size, since expanding one can take exponential time."""

import json
from collections.abc import Iterable

from headrace.frontend.schemas.document import CHARACTERS_PER_VALUE, Schema
from headrace.frontend.schemas.keywords import FORBIDDEN, MENTIONED

NAMING = ("properties", "patternProperties", "required", FORBIDDEN, MENTIONED)
LISTING = ("enum", "const", "pattern")


class StepBudget:
    def __init__(self, size: int) -> None:
        self.steps = min(500 + 20 * size, 20_000 + 3 * size)  # small schemas reuse their parts the most

    def spend(self, steps: int) -> bool:
        """Returns whether there were so many."""
        self.steps -= steps
        return self.steps >= 0

    def spend_on(self, parts: Iterable[Schema]) -> bool:
        """As many as it takes to read these, and to write out what they list."""
        return self.spend(1) and all(self.spend(_steps(part)) for part in parts)


def _steps(part: Schema) -> int:
    steps = 1 + len(part.get("prefixItems", ())) + len(part.get("enum", ()))
    for keyword, value in part.items():
        if keyword in NAMING:
            steps += len(value) + sum(map(len, value)) // CHARACTERS_PER_VALUE
        elif keyword in LISTING:
            steps += len(json.dumps(value, ensure_ascii=False)) // CHARACTERS_PER_VALUE
    return steps
