"""A step under DP attention. The loop sees the rows of all ranks as one step, and each rank runs only its own."""

from itertools import accumulate, chain
from typing import Self

from headrace.contract.step import Step, StepResult


class DPStep(Step, frozen=True, kw_only=True):
    ranks: list[Step]

    @classmethod
    def join(cls, ranks: list[Step]) -> Self:
        """Has the rows of one rank after another, with what grammar masks are built from."""
        drafts: dict[int, list[int]] = {}
        for first_row, step in zip(accumulate((len(step.slots) for step in ranks), initial=0), ranks, strict=False):
            drafts |= {first_row + row: tokens for row, tokens in step.drafts.items()}
        return cls(
            id=ranks[0].id,
            slots=list(chain.from_iterable(step.slots for step in ranks)),
            query_lens=list(chain.from_iterable(step.query_lens for step in ranks)),
            samples=list(chain.from_iterable(step.samples for step in ranks)),
            ends=list(chain.from_iterable(step.ends for step in ranks)),
            drafts=drafts,
            ranks=ranks,
        )


class DPStepResult(StepResult, frozen=True, kw_only=True):
    ranks: list[StepResult]

    @classmethod
    def join(cls, ranks: list[StepResult]) -> Self:
        """Has the tokens of one rank after another, with which grammars advance."""
        return cls(tokens=list(chain.from_iterable(result.tokens for result in ranks)), ranks=ranks)
