from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.config.lora import LoRAAdapter
from headrace.contract.step import NewRequest, PageTableUpdate, PromptSpan, SharedPrefix, Step
from headrace.kv_cache import RequestPages
from headrace.scheduler.prefill_budget import PrefillBudget
from headrace.scheduler.request import Request
from headrace.scheduler.spec_length import DraftLength


class Allocation(NamedTuple):
    slot: int
    request_pages: RequestPages


class ScheduledBatch(NamedTuple):
    step: Step
    requests: list[Request]  # one for each row

    def drafts(self, row: int) -> list[int]:
        """What the row verifies. Known once the step before has been committed."""
        return self.step.drafts.get(row) or self.requests[row].drafts[: self.step.samples[row] - 1]


@dataclass
class BatchBuilder:
    """A plan under construction."""

    budget: int
    draft_budget: int
    pace: PrefillBudget
    length: DraftLength
    restorable: int | None  # pages of prefixes that may yet come back from the host
    closed: bool = False  # to waiting requests
    requests: list[Request] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    joins: list[NewRequest] = field(default_factory=list)
    page_writes: list[PageTableUpdate] = field(default_factory=list)
    prompt_spans: list[PromptSpan] = field(default_factory=list)
    drafts: dict[int, list[int]] = field(default_factory=dict)
    proposing: list[int] = field(default_factory=list)

    def drafts_for(self, request: Request, budget: int, room: int) -> tuple[int, int]:
        """How many a row that samples verifies, and how many are then proposed. `room` is what its context has left."""
        if not (request.forced or self.length.depth):
            return 0, 0
        allowed, depth = self.length.allowed(request.acceptance), self.length.depth
        verified = min(request.drafts_wanted(allowed), budget, self.draft_budget)
        return verified, depth if allowed and verified + depth <= room else 0

    def add(self, request: Request, slot: int, count: int, samples: int, proposed: int) -> None:
        row, start, end = len(self.requests), request.num_scheduled_tokens, request.num_scheduled_tokens + count
        self.requests.append(request)
        self.slots.append(slot)
        self.counts.append(count)
        self.samples.append(samples)
        self.ends.append(end)
        self.budget -= count
        if samples > 1:
            self.draft_budget -= samples - 1
            if request.forced:
                self.drafts[row] = request.forced[: samples - 1]
        if request.logprobs and (scored := min(end, request.prompt_length - 1) - request.score_from) > 0:
            self.prompt_spans.append(PromptSpan(row, request.score_from - start, scored))
            request.score_from += scored
        if proposed:
            self.proposing.append(row)
        request.proposed = proposed
        request.num_scheduled_tokens = end
        request.num_output_placeholders += samples
        request.steps_in_flight += 1

    def plan(
        self, shared: list[SharedPrefix], finished_slots: list[int], adapters: dict[int, LoRAAdapter]
    ) -> ScheduledBatch:
        columns = (self.slots, self.counts, self.samples, self.ends)
        step = Step(
            *columns, self.joins, self.page_writes, self.prompt_spans, self.drafts, shared, finished_slots, adapters,
            self.proposing, self.length.depth,
        )  # fmt: skip
        return ScheduledBatch(step, self.requests)
