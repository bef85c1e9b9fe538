"""Speculative decoding: one request's drafts and acceptance rate."""

from msgspec import Struct, field

from headrace.contract.messages import SpecStats

PRIOR_RATE = 0.75  # before any evidence
PRIOR_WEIGHT = 2.0  # in drafts
DECAY = 0.85  # the share of the old evidence that is kept at each verify step
IDLE_DECAY = 0.005  # decay towards the prior in a step with no drafts, so that drafting is tried again


class Acceptance(Struct, gc=False):
    """Estimates the chance that a draft is accepted, if those before it were."""

    right: float = PRIOR_RATE * PRIOR_WEIGHT
    tried: float = PRIOR_WEIGHT

    @property
    def rate(self) -> float:
        return self.right / self.tried

    def observe(self, drafts: int, accepted: int) -> None:
        if drafts:
            self.right = DECAY * self.right + accepted
            self.tried = DECAY * self.tried + min(drafts, accepted + 1)  # drafts after a rejection tell nothing
        else:
            self.right += IDLE_DECAY * (PRIOR_RATE * PRIOR_WEIGHT - self.right)
            self.tried += IDLE_DECAY * (PRIOR_WEIGHT - self.tried)


class SpecState(Struct, gc=False):
    drafts: list[int] = []  # what follows the request's tokens on the device
    num_valid_drafts: int | None = None  # how many of those are worth verifying, if it has any
    proposed: int = 0  # how many its newest step was told to draft
    jump_forward_tokens: list[int] = []  # what its grammar forces after the steps in flight
    acceptance: Acceptance = field(default_factory=Acceptance)
    verified: SpecStats = SpecStats()
