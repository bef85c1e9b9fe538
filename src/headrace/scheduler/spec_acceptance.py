"""How likely a request's next draft is to be right, if those before it were."""

from dataclasses import dataclass

HOPED_RATE = 0.75  # where nothing is known
HOPE_WEIGHT = 2.0  # in drafts
KEPT = 0.85  # of the evidence, when more comes
FORGOTTEN = 0.005  # in a step with no drafts, so that a request that has stopped drafting tries again


@dataclass(slots=True)
class Acceptance:
    right: float = HOPED_RATE * HOPE_WEIGHT
    tried: float = HOPE_WEIGHT

    @property
    def rate(self) -> float:
        return self.right / self.tried

    def observe(self, drafts: int, accepted: int) -> None:
        if drafts:
            self.right = KEPT * self.right + accepted
            self.tried = KEPT * self.tried + min(drafts, accepted + 1)  # those after a wrong one tell nothing
        else:
            self.right += FORGOTTEN * (HOPED_RATE * HOPE_WEIGHT - self.right)
            self.tried += FORGOTTEN * (HOPE_WEIGHT - self.tried)
