"""Grammar state of structured-output requests: advances their matchers, and builds each step's bitmasks."""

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
        request.jump_forward_tokens = matcher.advance([])

    def forget(self, outputs: Iterable[RequestOutput]) -> None:
        for output in outputs if self._matchers else ():
            if output.finish is not None:
                self._matchers.pop(output.id, None)

    def advance(self, batch: ScheduledBatch, result: StepResult) -> None:
        for row, _, request, matcher in self._rows(batch):
            request.jump_forward_tokens = matcher.advance(result.tokens[row])

    def masks(self, attn_dp_rank: int, batch: ScheduledBatch) -> Masks | None:
        """Call this once the outputs of the step before `batch` have been processed."""
        samples: list[int] = []
        requests, rows = [], []
        for row, first, request, matcher in self._rows(batch):
            drafts = batch.drafts(row)
            samples += range(first, first + 1 + len(drafts))
            requests.append(request)
            rows.append((matcher, drafts))
            if (
                request.jump_forward_tokens
            ):  # this step takes some of them, and the next may be scheduled before it returns
                pairs = enumerate(zip(drafts, request.jump_forward_tokens, strict=False))
                accepted = next((index for index, (draft, forced) in pairs if draft != forced), len(drafts))
                request.jump_forward_tokens = request.jump_forward_tokens[accepted + 1 :]
        if not rows:
            return None
        bits = self._builders[attn_dp_rank].build(rows)
        for request, (matcher, _) in zip(requests, rows, strict=True):
            if error := matcher.error:
                self._scheduler.abort(request.id, Finish("abort", f"The grammar could not be followed: {error}", 400))
        return Masks(samples, bits)

    def _rows(self, batch: ScheduledBatch) -> Iterator[tuple[int, int, Request, Matcher]]:
        """The unfinished constrained rows that sample, each with the index of its first sample."""
        first = 0
        for row, request in enumerate(batch.requests if self._matchers else ()):
            if samples := batch.step.samples[row]:
                if request.finish is None and (matcher := self._matchers.get(request.id)):
                    yield row, first, request, matcher
                first += samples
