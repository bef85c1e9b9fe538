"""The scheduled batch of one step, and its builder."""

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
        """The draft tokens that the row verifies. Known once the previous step's outputs have been processed."""
        return self.step.drafts.get(row) or self.requests[row].spec.drafts[: self.step.samples[row] - 1]


@dataclass(kw_only=True, slots=True)
class BatchBuilder:
    """A batch under construction."""

    step_id: int
    budget: int  # tokens left in this step
    draft_budget: int
    prefill_budget: PrefillBudget
    length: DraftLength
    restorable: int | None  # prefix pages that may still be loaded from the host; None is no limit
    closed: bool = False  # no more waiting requests may be admitted
    requests: list[Request] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    query_lens: list[int] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    page_table_updates: list[PageTableUpdate] = field(default_factory=list)
    prompt_spans: list[PromptSpan] = field(default_factory=list)
    drafts: dict[int, list[int]] = field(default_factory=dict)
    proposing: list[int] = field(default_factory=list)

    def drafts_for(self, request: Request, budget: int, context_left: int) -> tuple[int, int]:
        """(drafts to verify, drafts to propose) for a row that samples. `context_left` is in tokens."""
        if not (request.spec.jump_forward_tokens or self.length.depth):
            return 0, 0
        allowed, depth = self.length.allowed(request.spec.acceptance), self.length.depth
        verified = min(request.drafts_wanted(allowed), budget, self.draft_budget)
        return verified, depth if allowed and verified + depth <= context_left else 0

    def add(self, request: Request, slot: int, count: int, samples: int, proposed: int) -> None:
        row, start, end = len(self.requests), request.num_scheduled_tokens, request.num_scheduled_tokens + count
        self.requests.append(request)
        self.slots.append(slot)
        self.query_lens.append(count)
        self.samples.append(samples)
        self.ends.append(end)
        self.budget -= count
        if samples > 1:
            self.draft_budget -= samples - 1
            if request.spec.jump_forward_tokens:
                self.drafts[row] = request.spec.jump_forward_tokens[: samples - 1]
        if request.extras and (spanned := min(end, request.prompt_length - 1) - request.extras_from) > 0:
            self.prompt_spans.append(PromptSpan(row, request.extras_from - start, spanned))
            request.extras_from += spanned
        if proposed:
            self.proposing.append(row)
        request.spec.proposed = proposed
        request.num_scheduled_tokens = end
        request.num_output_placeholders += samples
        request.last_step = self.step_id

    def build(
        self, *, shared: list[SharedPrefix], finished_slots: list[int], adapters: dict[int, LoRAAdapter]
    ) -> ScheduledBatch:
        step = Step(
            id=self.step_id,
            slots=self.slots,
            query_lens=self.query_lens,
            samples=self.samples,
            ends=self.ends,
            new_requests=self.new_requests,
            page_table_updates=self.page_table_updates,
            prompt_spans=self.prompt_spans,
            drafts=self.drafts,
            shared=shared,
            finished_slots=finished_slots,
            adapters=adapters,
            proposing=self.proposing,
            depth=self.length.depth,
        )
        return ScheduledBatch(step, self.requests)
