"""Grammar state of structured-output requests: advances their matchers, and builds each step's bitmasks."""

from collections.abc import Iterator

from headrace.contract.messages import Finish
from headrace.contract.step import Masks, StepResult
from headrace.grammar import MaskBuilder, Matcher
from headrace.scheduler import Request, ScheduledBatch, SchedulerInterface


class GrammarStates:
    def __init__(self, scheduler: SchedulerInterface, builder: MaskBuilder) -> None:
        self._scheduler = scheduler
        self._matchers: dict[int, Matcher] = {}
        self._builder = builder

    def add(self, request: Request, matcher: Matcher) -> None:
        self._matchers[request.id] = matcher
        request.spec.jump_forward_tokens = matcher.advance([])

    def forget(self, request_id: int) -> None:
        self._matchers.pop(request_id, None)

    def advance(self, batch: ScheduledBatch, result: StepResult) -> None:
        for row, _, request, matcher in self._rows(batch):
            request.spec.jump_forward_tokens = matcher.advance(result.tokens[row])

    def masks(self, batch: ScheduledBatch) -> Masks | None:
        """Call this once the outputs of the step before `batch` have been processed."""
        samples: list[int] = []
        requests, rows = [], []
        for row, first, request, matcher in self._rows(batch):
            drafts = batch.drafts(row)
            samples += range(first, first + 1 + len(drafts))
            requests.append(request)
            rows.append((matcher, drafts))
            # This step takes some of the forced tokens, and the next may be scheduled before it returns.
            if forced := request.spec.jump_forward_tokens:
                pairs = enumerate(zip(drafts, forced, strict=False))
                accepted = next((index for index, (draft, token) in pairs if draft != token), len(drafts))
                request.spec.jump_forward_tokens = forced[accepted + 1 :]
        if not rows:
            return None
        bits = self._builder.build(rows)
        for request, (matcher, _) in zip(requests, rows, strict=True):
            if error := matcher.error:
                self._scheduler.abort(request, Finish("abort", f"The grammar could not be followed: {error}", 400))
        return Masks(samples, bits)

    def _rows(self, batch: ScheduledBatch) -> Iterator[tuple[int, int, Request, Matcher]]:
        """The unfinished constrained rows that sample, each with the index of its first sample."""
        if not self._matchers:
            return
        first = 0
        for row, request in enumerate(batch.requests):
            if samples := batch.step.samples[row]:
                if request.finish is None and (matcher := self._matchers.get(request.id)):
                    yield row, first, request, matcher
                first += samples
