"""Keeps the matchers of constrained requests in step with their tokens."""

from collections.abc import Iterable, Iterator, Sequence

from headrace.contract.messages import Finish, RequestOutput
from headrace.contract.step import Masks, StepResult
from headrace.grammar import MaskBuilder, Matcher
from headrace.scheduler import DPScheduler, Request, ScheduledBatch


class GrammarStates:
    def __init__(self, scheduler: DPScheduler, builders: Sequence[MaskBuilder]) -> None:
        self._scheduler = scheduler
        self._matchers: dict[int, Matcher] = {}
        self._builders = builders

    def add(self, request: Request, matcher: Matcher) -> None:
        self._matchers[request.id] = matcher
        request.forced = matcher.advance([])

    def forget(self, outputs: Iterable[RequestOutput]) -> None:
        for output in outputs if self._matchers else ():
            if output.finish is not None:
                self._matchers.pop(output.id, None)

    def advance(self, plan: ScheduledBatch, result: StepResult) -> None:
        for row, _, request, matcher in self._rows(plan):
            request.forced = matcher.advance(result.tokens[row])

    def masks(self, attn_dp_rank: int, plan: ScheduledBatch) -> Masks | None:
        """Call this once the step before `plan` has been committed."""
        samples: list[int] = []
        requests, rows = [], []
        for row, first, request, matcher in self._rows(plan):
            drafts = plan.drafts(row)
            samples += range(first, first + 1 + len(drafts))
            requests.append(request)
            rows.append((matcher, drafts))
            if request.forced:  # this step will take some of those, and the next may be planned before it is back
                pairs = enumerate(zip(drafts, request.forced, strict=False))
                accepted = next((index for index, (draft, forced) in pairs if draft != forced), len(drafts))
                request.forced = request.forced[accepted + 1 :]
        if not rows:
            return None
        bits = self._builders[attn_dp_rank].build(rows)
        for request, (matcher, _) in zip(requests, rows, strict=True):
            if error := matcher.error:
                self._scheduler.abort(request.id, Finish("abort", f"The grammar could not be followed: {error}", 400))
        return Masks(samples, bits)

    def _rows(self, plan: ScheduledBatch) -> Iterator[tuple[int, int, Request, Matcher]]:
        """The unfinished constrained rows that sample, each with the number of its first sample."""
        first = 0
        for row, request in enumerate(plan.requests if self._matchers else ()):
            if samples := plan.step.samples[row]:
                if request.finish is None and (matcher := self._matchers.get(request.id)):
                    yield row, first, request, matcher
                first += samples
