from dataclasses import dataclass

HOPED_RATE = 0.75  # where nothing is known
HOPE_WEIGHT = 2.0  # in drafts
KEPT_BY_TRIAL = 0.85  # of the evidence, when more comes
KEPT_BY_STEP = 0.99  # when none does, so that a request that has stopped drafting tries again


@dataclass(slots=True)
class Acceptance:
    """How likely a request's draft is to be right, if those before it were."""

    right: float = 0.0
    tried: float = 0.0

    @property
    def rate(self) -> float:
        return (self.right + HOPED_RATE * HOPE_WEIGHT) / (self.tried + HOPE_WEIGHT)

    def observe(self, drafts: int, accepted: int) -> None:
        """Drafts after a wrong one tell nothing."""
        kept = KEPT_BY_TRIAL if drafts else KEPT_BY_STEP
        self.right = kept * self.right + accepted
        self.tried = kept * self.tried + min(drafts, accepted + 1)
