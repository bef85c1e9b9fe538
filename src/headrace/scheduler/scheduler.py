"""The scheduler: `schedule` builds a step, and `update_from_output` applies its result.

With overlap scheduling, a step is scheduled while the one before it is still in flight.
"""

import math
from collections import deque
from itertools import chain, compress
from typing import Literal

from headrace.contract.kv_cache import CostModel, EngineLimits
from headrace.contract.kv_transfer import HostCacheConfig
from headrace.contract.messages import Finish, RequestOutput
from headrace.contract.stats import SchedulerStats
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

RECENT_PROMPTS = 100  # the window of the cache hit rate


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
        self.needs_preemption = False  # if set, the loop drains the steps in flight before scheduling again
        self._capacity = capacity
        self._cost = cost
        self._whole_media = whole_media
        self._length_scaling = length_scaling
        self._cascade = CascadeGroups(capacity)
        self._refused_at: tuple[int, int] | None = None  # (queue version, available pages) when admission last failed
        self._free_slots = list(reversed(range(capacity.slots)))
        self._requests: dict[int, Request] = {}  # the unfinished ones
        self._finished_slots: list[int] = []
        self._outputs: list[RequestOutput] = []
        self._steps_in_flight = 0
        self._unsampled: deque[list[Request]] = deque()  # for each step in the pipeline, the requests it will sample
        self._victims: list[Request] = []  # running requests that block one of higher priority
        self._preemptions = 0
        self._recent: deque[tuple[int, int]] = deque(maxlen=RECENT_PROMPTS)  # (prompt tokens, cached tokens)
        self._speculation = Speculation(capacity.drafts, None if fixed_drafts else cost)

    @property
    def slots(self) -> int:
        return self._capacity.slots

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    def prepare(self, request: Request) -> Finish | None:
        """Sets a new request's cache salts, the same on any DP-attention rank. Returns an error if it cannot run."""
        request.mark_spans(self._capacity, self._whole_media)
        refusal = self.adapters.provide(request)
        if self._length_scaling:
            request.scale_rope(self._length_scaling)
        return refusal

    def hit(self, request: Request) -> int:
        """The length of the request's cached prefix, in pages."""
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
        """Preempts every running request. No step may be in flight."""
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
        any_decoding, host = any(request.decoding for request in self.running), self.cache.host
        prefill_budget = PrefillBudget(self._cost if any_decoding else None)
        restorable = host.config.step_pages if host and any_decoding else None
        length = self._speculation.length(self.running)
        builder = BatchBuilder(
            self._capacity.step_tokens, self._capacity.step_drafts, prefill_budget, length, restorable
        )
        self.cache.begin_step()
        victims, self._victims, self.needs_preemption = self._victims, [], False
        for request in () if self._steps_in_flight else victims:
            self._preempt(request)
        preemptions = self._preemptions
        due = self._due()
        later = len(due)
        for request, allocation in due:
            later -= 1
            if self._preemptions > preemptions and request not in self.running:
                break
            if request.finish is None and len(request.tokens) + request.num_output_placeholders < request.stop_length:
                # One token is kept for each later request, so that none waits for another's prompt or drafts.
                self._schedule_running(builder, request, allocation, builder.budget - later)
        if not self.needs_preemption and self._preemptions == preemptions:
            self._admit(builder)
        if not builder.requests:
            return None
        self._steps_in_flight += 1
        if self.stages > 1:
            self._unsampled.append(list(compress(builder.requests, builder.samples)))
        finished_slots, self._finished_slots = self._finished_slots, []
        return builder.build(self._cascade.groups(builder, self.running), finished_slots, self.adapters.take_loads())

    def sampling(self) -> None:
        """Notes that the oldest step in the pipeline is being sampled, so its requests can be scheduled again."""
        if self._unsampled:
            self._unsampled.popleft()

    def update_from_output(self, batch: ScheduledBatch, result: StepResult) -> None:
        self._steps_in_flight -= 1
        results = zip(batch.requests, batch.step.samples, result.tokens, strict=True)
        for row, (request, samples, tokens) in enumerate(results):
            request.steps_in_flight -= 1
            request.num_output_placeholders -= samples
            request.num_scheduled_tokens -= samples - len(tokens) if samples > 1 else 0
            if request.finish is None:  # otherwise its end was seen a step late, and the row is dropped
                self._speculation.count(request, samples, len(tokens), forced=row in batch.step.drafts)
                request.append_output(tokens, result.extras.get(row))
                request.drafts, request.num_valid_drafts = result.drafts.get(row, []), result.num_valid_drafts.get(row)
                if row in result.failures and request.finish is None:
                    request.finish = result.failures[row]
                if request.report_due:
                    self._report(request)
            # A step in flight may still use its slot and pages, so they are freed when that step finishes.
            if request.finish is not None and not request.steps_in_flight:
                self._free(request)
            elif request.finish is None and len(request.tokens) == request.stop_length:
                self._recompute(request)
        if NOT_A_NUMBER in result.failures.values():
            self.cache.flush()  # a NaN can spread to earlier tokens of its tile, whose pages others might share

    def _due(self) -> list[tuple[Request, Allocation]]:
        """The running requests to schedule. A pipeline splits decodes evenly over its stages; chunks go at once."""
        if self.stages == 1:
            return list(self.running.items())
        under_way = set(chain.from_iterable(self._unsampled))
        decoding = [request for request in self.running if request.decoding and request not in under_way]
        share = math.ceil(len(self.running) / self.stages)
        skipped = under_way.union(decoding[share:])
        return [(request, allocation) for request, allocation in self.running.items() if request not in skipped]

    def _schedule_running(self, builder: BatchBuilder, request: Request, allocation: Allocation, budget: int) -> None:
        while not self._schedule_request(builder, request, allocation, budget):
            if self._steps_in_flight:
                self.needs_preemption = True
                return
            self._preempt(last := next(reversed(self.running)))
            if last is request:
                return

    def _admit(self, builder: BatchBuilder) -> None:
        skipped: list[Request] = []  # skipped for a prefix or a LoRA slot; they return to the queue's head
        self._admit_ready(builder, skipped)
        for request in reversed(skipped):
            self.waiting.add(request, first=True)

    def _admit_ready(self, builder: BatchBuilder, skipped: list[Request]) -> None:
        # Each running request must get a token in each step, so there are never more of them than the budget.
        most = min(self._capacity.slots, self._capacity.step_tokens)
        candidates = self.waiting.candidates()
        waiting_for_lora = 0  # those of `skipped` that wait for a LoRA slot: no slot or page is kept for them
        while (admitted := len(self.running) + len(skipped) - waiting_for_lora) < most and not self._still_refused():
            if (
                builder.budget == 0
                or builder.closed
                or builder.prefill_budget.spent
                or (request := next(candidates, None)) is None
            ):
                return
            if waiting_for_lora == LOOKAHEAD or (skipped and request.priority < skipped[0].priority):
                return
            if not (has_lora := self.adapters.has_slot(request.adapter)):
                # They all have one priority, so if the first cannot preempt for a LoRA slot, none can.
                can_preempt = not waiting_for_lora and outranked_users(request.priority, self.running, self.adapters)
                if can_preempt or not may_be_passed(request):
                    break
                waiting_for_lora += 1
            prefix = self.cache.match(request.tokens, request.salts, request.reusable) if has_lora else []
            if has_lora and not request.chunk(len(prefix) * self.cache.page_size, 1, builder.budget):
                return
            if not (has_lora and self.cache.is_ready(prefix)):
                self.waiting.discard(request)
                skipped.append(request)
                continue
            request_pages = self.cache.acquire(prefix, request.tokens, request.salts)
            # A spare page for each running request keeps the new one from being preempted straight away.
            if not self.cache.can_allocate(request_pages, len(request.tokens), self._capacity.step_tokens, admitted):
                self.cache.release(request_pages)
                self._refused_at = (self.waiting.version, self.cache.available)
                break
            if not self._restore(builder, request, request_pages, prefix):
                self.cache.release(request_pages)
                return
            self.waiting.take(request, skipped)
            if self.waiting:
                self.cache.mark_fork(request_pages, request.tokens, self.waiting.first.tokens)
            self._allocate(builder, request, request_pages)
        self._victims = choose_victims(self.waiting, self.running, self.adapters)
        self.needs_preemption = bool(self._victims)

    def _restore(
        self, builder: BatchBuilder, request: Request, request_pages: RequestPages, prefix: list[Node]
    ) -> bool:
        """Loads the prefix from the host, and returns whether that is done. A long one is spread over steps."""
        indices, whole = self.cache.restore(request_pages, prefix, builder.restorable)
        request.restored.update(indices)
        if builder.restorable is not None:
            builder.restorable -= len(indices)
        return whole

    def _still_refused(self) -> bool:
        """Whether nothing has changed since admission last failed. Trying again costs time in the prompt's length."""
        version, available = self._refused_at or (None, 0)
        return version == self.waiting.version and self.cache.available <= available

    def _allocate(self, builder: BatchBuilder, request: Request, request_pages: RequestPages) -> None:
        slot = self._free_slots.pop()
        jumps_ahead = outranks_last(request.priority, self.running)
        allocation = self.running[request] = Allocation(slot, request_pages)
        if jumps_ahead:
            self.running = dict(sorted(self.running.items(), key=lambda entry: -entry[0].priority))
        request.num_scheduled_tokens = request_pages.length * self.cache.page_size
        if not request.preemptions:
            request.admit(sum(index < request_pages.length for index in request.restored) * self.cache.page_size)
            self._recent.append((request.prompt_length, request.cached_tokens))
        builder.new_requests.append(
            NewRequest(
                slot=slot,
                packed_tokens=request.tokens.tobytes(),
                prompt_length=request.prompt_length,
                computed=request.num_scheduled_tokens,
                sampling=request.sampling,
                extras=request.extras,
                media=request.media,
                adapter=self.adapters.claim(request.adapter),
                rope_length=request.rope_length,
                num_type1_tokens=request.num_type1_tokens,
            )
        )
        if request_pages.length:
            builder.page_table_updates += (
                PageTableUpdate(group, slot, first, request_pages.held(group))
                for group, first in enumerate(request_pages.first)
            )
        scheduled = self._schedule_request(builder, request, allocation, builder.budget)
        assert scheduled, "admission checked that the pages are available"

    def _schedule_request(self, builder: BatchBuilder, request: Request, allocation: Allocation, budget: int) -> bool:
        """Adds a row with as many of the request's tokens as the budget allows, unless pages are lacking."""
        uncomputed = len(request.tokens) + request.num_output_placeholders - request.num_scheduled_tokens
        count = (
            1
            if uncomputed == 1
            else builder.prefill_budget.grant(request.num_scheduled_tokens, min(uncomputed, budget))
        )
        if request.unsplittable_spans and not (count := request.chunk(request.num_scheduled_tokens, count, budget)):
            builder.closed = True  # or new requests could starve it of budget for ever
            return True
        samples, end = int(count == uncomputed), request.num_scheduled_tokens + count
        drafts, proposed = (
            builder.drafts_for(request, budget - count, self._capacity.context - end) if samples else (0, 0)
        )
        covered, further = allocation.request_pages.length * self.cache.page_size, drafts + proposed
        if end + further > covered and not self._grow(builder, request, allocation, end + further, further):
            drafts = proposed = 0  # they are not worth a preemption
            if end > covered and not self._grow(builder, request, allocation, end, drafts):
                return False
        builder.add(request, allocation.slot, count + drafts, samples + drafts, proposed)
        if count + drafts > 1:  # a lone token can wait until the request next takes a page
            # Inserted before they are computed: even a later row of this step reads them only once they are written.
            self._insert(request, allocation.request_pages)
        return True

    def _grow(self, builder: BatchBuilder, request: Request, allocation: Allocation, tokens: int, drafts: int) -> bool:
        slot, request_pages = allocation
        # The device does steps in order, so no later step can write a page that an earlier one has yet to read.
        self._insert(request, request_pages)
        next_start = min(request.num_scheduled_tokens, len(request.tokens))  # its next row starts no earlier
        self.cache.free_out_of_window(request_pages, next_start)
        first = request_pages.length
        if not self.cache.grow(request_pages, tokens, drafts):
            return False
        builder.page_table_updates += (
            PageTableUpdate(group, slot, first, pages[first:]) for group, pages in enumerate(request_pages.pages)
        )
        return True

    def _insert(self, request: Request, request_pages: RequestPages) -> None:
        """Inserts in the radix tree the full pages whose tokens are both known and scheduled."""
        self.cache.insert(request_pages, request.tokens, min(request.num_scheduled_tokens, len(request.tokens)))

    def _preempt(self, request: Request) -> None:
        self._free(request)
        request.num_valid_drafts = None
        request.preemptions += 1
        self._preemptions += 1
        self.waiting.add(request, first=True)

    def _recompute(self, request: Request) -> None:
        """Requeues a request that has outgrown its RoPE scaling. No step of its own was scheduled past that."""
        assert self._length_scaling and not request.steps_in_flight
        self._preempt(request)
        request.scale_rope(self._length_scaling)

    def _free(self, request: Request) -> None:
        """The only function that frees a slot and its pages."""
        slot, request_pages = self.running.pop(request)
        self._insert(request, request_pages)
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
