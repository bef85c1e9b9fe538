"""The version of an engine's weights. Weight updates advance it, and both sides of a KV transfer must agree on it."""

from dataclasses import dataclass


@dataclass
class WeightVersion:
    name: str | None = None  # None until an update names one; till then it is --weight-version
    unnamed_updates: int = 0  # since then

    def set(self, name: str) -> None:
        self.name, self.unnamed_updates = name, 0
