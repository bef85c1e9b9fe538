"""Plans steps and commits their results. A step may be planned while the one before it is still in flight."""

import math
from collections import deque
from itertools import chain, compress
from typing import Literal

from headrace.contract.kv_cache import CostModel, EngineLimits
from headrace.contract.kv_transfer import HostCacheConfig
from headrace.contract.messages import Finish, RequestOutput, SchedulerStats
from headrace.contract.step import NOT_A_NUMBER, LengthScaling, NewRequest, PageTableUpdate, StepResult
from headrace.kv_cache import KVCacheManager, Node, RequestPages
from headrace.scheduler.batch import Allocation, BatchBuilder, ScheduledBatch
from headrace.scheduler.cascade import CascadeGroups
from headrace.scheduler.lora_slots import LoRASlots
from headrace.scheduler.prefill_budget import PrefillBudget
from headrace.scheduler.priorities import choose_victims, outranked_users, outranks_last
from headrace.scheduler.queue import LOOKAHEAD, WaitingQueue, may_be_passed
from headrace.scheduler.request import Request
from headrace.scheduler.spec_length import Speculation

RECENT_PROMPTS = 100  # that the hit rate is taken over


class Scheduler:
    def __init__(
        self,
        capacity: EngineLimits,
        policy: Literal["fcfs", "lpm"] = "fcfs",
        reuse_prefixes: bool = True,
        cost: CostModel | None = None,
        whole_media: bool = False,
        fixed_drafts: bool = False,
        stages: int = 1,
        host: HostCacheConfig | None = None,
        length_scaling: LengthScaling | None = None,
    ) -> None:
        self.stages = stages
        self.cache = KVCacheManager(capacity, reuse_prefixes and not capacity.disable_chunking, host)
        self.waiting = WaitingQueue(policy, self.cache)
        self.adapters = LoRASlots()
        self.running: dict[Request, Allocation] = {}  # by priority, then oldest first
        self.needs_preemption = (
            False  # someone may have to be preempted, so the next plan should come after the last commit
        )
        self._capacity = capacity
        self._cost = cost
        self._whole_media = whole_media
        self._length_scaling = length_scaling
        self._sharing = CascadeGroups(capacity)
        self._refused_at: tuple[int, int] | None = None  # the queue's version and the free pages, when none could join
        self._free_slots = list(reversed(range(capacity.slots)))
        self._requests: dict[int, Request] = {}  # the unfinished ones
        self._finished_slots: list[int] = []
        self._outputs: list[RequestOutput] = []
        self._steps_in_flight = 0
        self._unsampled: deque[list[Request]] = deque()  # for each step within a pipeline, those that it will draw for
        self._victims: list[Request] = []  # they run, and are in the way of a request of higher priority
        self._preemptions = 0
        self._recent: deque[tuple[int, int]] = deque(maxlen=RECENT_PROMPTS)  # their tokens, and those that were cached
        self._speculation = Speculation(capacity.drafts, None if fixed_drafts else cost)

    @property
    def slots(self) -> int:
        return self._capacity.slots

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    def prepare(self, request: Request) -> Finish | None:
        """Settles the keys of a newcomer's pages, as any lane would. Returns a refusal if it cannot run."""
        request.divide(self._capacity, self._whole_media)
        refusal = self.adapters.provide(request)
        if self._length_scaling:
            request.scale_rope(self._length_scaling)
        return refusal

    def hit(self, request: Request) -> int:
        """The pages that it would find here."""
        return len(self.cache.match(request.tokens, request.salts, request.reusable))

    def has_begun(self, request_id: int) -> bool:
        return request_id in self._requests and self._requests[request_id].num_scheduled_tokens > 0

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        self.waiting.add(request)

    def abort(self, request_id: int, finish: Finish) -> None:
        if request := self._requests.get(request_id):
            request.finish = finish
            self.waiting.discard(request)
            self._report(request)
            if request in self.running and not request.steps_in_flight:
                self._free(request)

    def retract(self) -> None:
        """Preempts all that run. No step may be in flight."""
        for request in list(reversed(self.running)):
            self._preempt(request)

    def take_outputs(self) -> list[RequestOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def load(self) -> SchedulerStats:
        used, cached = self.cache.occupancy(self.cache.pools)
        host_used, host_cached = self.cache.occupancy(self.cache.host.pools) if self.cache.host else (0, 0)
        return SchedulerStats(
            running=len(self.running),
            waiting=len(self.waiting),
            used_tokens=used,
            cached_tokens=cached,
            usage=max(1 - each.available / each.size for each in self.cache.pools),
            preemptions=self._preemptions,
            drafted_tokens=self._speculation.totals.proposed,
            accepted_drafts=self._speculation.totals.accepted,
            avg_spec_accept_length=self._speculation.accept_length,
            host_used_tokens=host_used,
            host_cached_tokens=host_cached,
            waiting_tokens=self.waiting.tokens,
            recent_prompt_tokens=sum(length for length, _ in self._recent),
            recent_cached_tokens=sum(hit for _, hit in self._recent),
        )

    def schedule(self) -> ScheduledBatch | None:
        """Running requests go first. What is left of the budget admits waiting ones."""
        awaited, host = any(request.decoding for request in self.running), self.cache.host
        pace, restorable = (
            PrefillBudget(self._cost if awaited else None),
            host.room.step_pages if host and awaited else None,
        )
        length = self._speculation.length(self.running)
        rows = BatchBuilder(self._capacity.step_tokens, self._capacity.step_drafts, pace, length, restorable)
        self.cache.begin_step()
        victims, self._victims, self.needs_preemption = self._victims, [], False
        for request in () if self._steps_in_flight else victims:
            self._preempt(request)
        preemptions = self._preemptions
        due = self._due()
        later = len(due)
        for request, seat in due:
            later -= 1
            if self._preemptions > preemptions and request not in self.running:
                break
            if request.finish is None and len(request.tokens) + request.num_output_placeholders < request.stop_length:
                # One token is kept for each later request, so that none waits for another's prompt or drafts.
                self._continue(rows, request, seat, rows.budget - later)
        if not self.needs_preemption and self._preemptions == preemptions:
            self._admit(rows)
        if not rows.requests:
            return None
        self._steps_in_flight += 1
        if self.stages > 1:
            self._unsampled.append(list(compress(rows.requests, rows.samples)))
        finished_slots, self._finished_slots = self._finished_slots, []
        return rows.plan(self._sharing.groups(rows, self.running), finished_slots, self.adapters.take_arrivals())

    def sampling(self) -> None:
        """The oldest step within the pipeline is being sampled, so its requests can go on."""
        if self._unsampled:
            self._unsampled.popleft()

    def update_from_output(self, plan: ScheduledBatch, result: StepResult) -> None:
        self._steps_in_flight -= 1
        rows = zip(plan.requests, plan.step.samples, result.tokens, strict=True)
        for row, (request, samples, tokens) in enumerate(rows):
            request.steps_in_flight -= 1
            request.num_output_placeholders -= samples
            request.num_scheduled_tokens -= samples - len(tokens) if samples > 1 else 0
            if request.finish is None:  # otherwise its end was seen a step late, and the row is dropped
                self._speculation.count(request, samples, len(tokens), forced=row in plan.step.drafts)
                request.commit(tokens, result.scores.get(row), result.prompt_scores.get(row))
                request.drafts, request.num_valid_drafts = result.drafts.get(row, []), result.num_valid_drafts.get(row)
                if row in result.failures and request.finish is None:
                    request.finish = result.failures[row]
                if request.report_due:
                    self._report(request)
            # A step in flight may still name its slot and pages, so they wait for that step to retire.
            if request.finish is not None and not request.steps_in_flight:
                self._free(request)
            elif request.finish is None and len(request.tokens) == request.stop_length:
                self._recompute(request)
        if NOT_A_NUMBER in result.failures.values():
            self.cache.flush()  # a NaN can spread to earlier tokens of its tile, whose pages others might share

    def _due(self) -> list[tuple[Request, Allocation]]:
        """In a pipeline, those that decode take turns in even shares. A prompt's chunks follow each other at once."""
        if self.stages == 1:
            return list(self.running.items())
        under_way = set(chain.from_iterable(self._unsampled))
        decoding = [request for request in self.running if request.decoding and request not in under_way]
        share = math.ceil(len(self.running) / self.stages)
        skipped = under_way.union(decoding[share:])
        return [(request, seat) for request, seat in self.running.items() if request not in skipped]

    def _continue(self, rows: BatchBuilder, request: Request, seat: Allocation, budget: int) -> None:
        while not self._schedule(rows, request, seat, budget):
            if self._steps_in_flight:
                self.needs_preemption = True
                return
            self._preempt(last := next(reversed(self.running)))
            if last is request:
                return

    def _admit(self, rows: BatchBuilder) -> None:
        early: list[Request] = []  # they wait for their prefixes or their adapters, and keep their turns
        self._admit_ready(rows, early)
        for request in reversed(early):
            self.waiting.add(request, first=True)

    def _admit_ready(self, rows: BatchBuilder, early: list[Request]) -> None:
        # Each running request must get a token in each step, so there are never more of them than the budget.
        most = min(self._capacity.slots, self._capacity.step_tokens)
        candidates = self.waiting.candidates()
        waiting_for_lora = 0  # of `early`, those that wait for an adapter: no seat or page is kept for them
        while (admitted := len(self.running) + len(early) - waiting_for_lora) < most and not self._still_refused():
            if rows.budget == 0 or rows.closed or rows.pace.spent or (request := next(candidates, None)) is None:
                return
            if waiting_for_lora == LOOKAHEAD or (early and request.priority < early[0].priority):
                return
            if not (placed := self.adapters.has_room(request.adapter)):
                # They are all of one priority, so if the first cannot take a place, none can.
                takes_place = not waiting_for_lora and outranked_users(request.priority, self.running, self.adapters)
                if takes_place or not may_be_passed(request):
                    break
                waiting_for_lora += 1
            prefix = self.cache.match(request.tokens, request.salts, request.reusable) if placed else []
            if placed and not request.chunk(len(prefix) * self.cache.page_size, 1, rows.budget):
                return
            if not (placed and self.cache.is_ready(prefix)):
                self.waiting.discard(request)
                early.append(request)
                continue
            request_pages = self.cache.acquire(prefix, request.tokens, request.salts)
            # A spare page for each running request keeps the newcomer from being preempted straight away.
            if not self.cache.has_room(request_pages, len(request.tokens), self._capacity.step_tokens, admitted):
                self.cache.release(request_pages)
                self._refused_at = (self.waiting.version, self.cache.available)
                break
            if not self._restore(rows, request, request_pages, prefix):
                self.cache.release(request_pages)
                return
            self.waiting.take(request, early)
            if self.waiting:
                self.cache.mark_fork(request_pages, request.tokens, self.waiting.first.tokens)
            self._allocate(rows, request, request_pages)
        self._victims = choose_victims(self.waiting, self.running, self.adapters)
        self.needs_preemption = bool(self._victims)

    def _restore(self, rows: BatchBuilder, request: Request, request_pages: RequestPages, prefix: list[Node]) -> bool:
        """Whether the prefix is on the device now. A long one takes several steps, so that it stalls no stream."""
        places, whole = self.cache.restore(request_pages, prefix, rows.restorable)
        request.restored.update(places)
        if rows.restorable is not None:
            rows.restorable -= len(places)
        return whole

    def _still_refused(self) -> bool:
        """Trying a request takes time in its length, so that is not done again at each step."""
        version, available = self._refused_at or (None, 0)
        return version == self.waiting.version and self.cache.available <= available

    def _allocate(self, rows: BatchBuilder, request: Request, request_pages: RequestPages) -> None:
        slot = self._free_slots.pop()
        jumps_ahead = outranks_last(request.priority, self.running)
        seat = self.running[request] = Allocation(slot, request_pages)
        if jumps_ahead:
            self.running = dict(sorted(self.running.items(), key=lambda entry: -entry[0].priority))
        request.num_scheduled_tokens = request_pages.length * self.cache.page_size
        if not request.preemptions:
            request.admit(sum(place < request_pages.length for place in request.restored) * self.cache.page_size)
            self._recent.append((request.prompt_length, request.cached_tokens))
        rows.joins.append(
            NewRequest(
                slot,
                request.tokens.tobytes(),
                request.prompt_length,
                request.num_scheduled_tokens,
                request.sampling,
                request.logprobs,
                request.media,
                self.adapters.claim(request.adapter),
                request.rope_length,
            )
        )
        if request_pages.length:
            rows.page_writes += (
                PageTableUpdate(group, slot, first, request_pages.held(group))
                for group, first in enumerate(request_pages.first)
            )
        scheduled = self._schedule(rows, request, seat, rows.budget)
        assert scheduled, "admission made sure of the room"

    def _schedule(self, rows: BatchBuilder, request: Request, seat: Allocation, budget: int) -> bool:
        """Adds a row with as many of the request's tokens as the budget allows, unless pages are lacking."""
        uncomputed = len(request.tokens) + request.num_output_placeholders - request.num_scheduled_tokens
        count = 1 if uncomputed == 1 else rows.pace.grant(request.num_scheduled_tokens, min(uncomputed, budget))
        if request.uncut and not (count := request.chunk(request.num_scheduled_tokens, count, budget)):
            rows.closed = True  # or newcomers could keep it short of budget for ever
            return True
        samples, end = int(count == uncomputed), request.num_scheduled_tokens + count
        drafts, proposed = rows.drafts_for(request, budget - count, self._capacity.context - end) if samples else (0, 0)
        covered, further = seat.request_pages.length * self.cache.page_size, drafts + proposed
        if end + further > covered and not self._grow(rows, request, seat, end + further, further):
            drafts = proposed = 0  # they are not worth a preemption
            if end > covered and not self._grow(rows, request, seat, end, drafts):
                return False
        rows.add(request, seat.slot, count + drafts, samples + drafts, proposed)
        if count + drafts > 1:  # a lone token can wait until the request next takes a page
            # Published before they are computed: even a later row of this step reads them only once they are written.
            self._publish(request, seat.request_pages)
        return True

    def _grow(self, rows: BatchBuilder, request: Request, seat: Allocation, tokens: int, drafts: int) -> bool:
        slot, request_pages = seat
        # The device does steps in order, so no later step can write a page that an earlier one has yet to read.
        self._publish(request, request_pages)
        self.cache.free_out_of_window(
            request_pages, min(request.num_scheduled_tokens, len(request.tokens))
        )  # its next row starts no earlier
        first = request_pages.length
        if not self.cache.grow(request_pages, tokens, drafts):
            return False
        rows.page_writes += (
            PageTableUpdate(group, slot, first, pages[first:]) for group, pages in enumerate(request_pages.pages)
        )
        return True

    def _publish(self, request: Request, request_pages: RequestPages) -> None:
        """Offers the pages whose tokens are both committed and planned."""
        self.cache.publish(request_pages, request.tokens, min(request.num_scheduled_tokens, len(request.tokens)))

    def _preempt(self, request: Request) -> None:
        self._free(request)
        request.num_valid_drafts = None
        request.preemptions += 1
        self._preemptions += 1
        self.waiting.add(request, first=True)

    def _recompute(self, request: Request) -> None:
        """It has outgrown the scaling of its keys. No step was planned past that, so none of its own is in flight."""
        assert self._length_scaling and not request.steps_in_flight
        self._preempt(request)
        request.scale_rope(self._length_scaling)

    def _free(self, request: Request) -> None:
        """The one place where a slot and its pages are given back."""
        slot, request_pages = self.running.pop(request)
        self._publish(request, request_pages)
        self.cache.release(request_pages)
        self._free_slots.append(slot)
        self.adapters.release(request.adapter)
        if request.media:
            self._finished_slots.append(slot)
        self._victims = []
        self._refused_at = None

    def _report(self, request: Request) -> None:
        self._outputs.append(request.report())
        if request.finish is not None:
            del self._requests[request.id]
