"""The scheduler: `schedule` builds a step, and `update_from_output` applies its result.

With overlap scheduling, a step is scheduled while the one before it is still in flight.
"""

from typing import Literal

from headrace.contract.kv_cache import CostModel, EngineLimits
from headrace.contract.kv_transfer import HostCacheConfig, KVOffloader
from headrace.contract.messages import Finish
from headrace.contract.stats import SchedulerStats
from headrace.contract.step import NOT_A_NUMBER, LengthScaling, StepResult
from headrace.kv_cache import KVCacheManager
from headrace.scheduler.admission import Admission
from headrace.scheduler.allocator import Allocator
from headrace.scheduler.batch import Allocation, BatchBuilder, ScheduledBatch
from headrace.scheduler.cascade import CascadeGroups
from headrace.scheduler.lora_slots import LoRASlots
from headrace.scheduler.pipeline import next_microbatch
from headrace.scheduler.prefill_budget import PrefillBudget
from headrace.scheduler.queue import WaitingQueue
from headrace.scheduler.request import Request, RequestStatus
from headrace.scheduler.request_table import RequestTable
from headrace.scheduler.spec_length import Speculation


class Scheduler:
    """`SchedulerInterface` documents the methods that the loop calls."""

    def __init__(
        self,
        capacity: EngineLimits,
        *,
        requests: RequestTable | None = None,
        lora_slots: LoRASlots | None = None,
        policy: Literal["fcfs", "lpm"] = "fcfs",
        reuse_prefixes: bool = True,
        cost: CostModel | None = None,
        whole_media: bool = False,
        fixed_drafts: bool = False,
        pp_size: int = 1,
        host: HostCacheConfig | None = None,
        offloader: KVOffloader | None = None,
        length_scaling: LengthScaling | None = None,
    ) -> None:
        """`requests` and `lora_slots` may be shared with other schedulers. `offloader` copies the pages of `host`."""
        self.slots = capacity.slots
        self.pp_size = pp_size
        self.needs_preemption = False
        self.requests = requests or RequestTable()
        self.lora_slots = lora_slots or LoRASlots()
        self.offloader = offloader
        self.cache = KVCacheManager(capacity, reuse_prefixes and not capacity.disable_chunking, host)
        self.waiting = WaitingQueue(policy, self.cache)
        self._allocator = Allocator(capacity, self.cache, self.lora_slots)
        self.running = self._allocator.running
        self._admission = Admission(
            capacity,
            requests=self.requests,
            waiting=self.waiting,
            allocator=self._allocator,
            cache=self.cache,
            lora_slots=self.lora_slots,
        )
        self._cascade = CascadeGroups(capacity)
        self._speculation = Speculation(capacity.drafts, None if fixed_drafts else cost)
        self._capacity = capacity
        self._cost = cost
        self._whole_media = whole_media
        self._length_scaling = length_scaling
        self._last_scheduled = self._last_finished = 0  # step ids; those between are in flight
        self._victims: list[Request] = []  # running requests that block one of higher priority
        self._preemptions = 0

    @property
    def num_running(self) -> int:
        return len(self.running)

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    def schedule(self, step_id: int, last_sampled: int) -> ScheduledBatch | None:
        builder = self._new_builder(step_id)
        self.cache.begin_step()
        self.needs_preemption = False

        # First, make way for the request of higher priority that the last step could not admit.
        victims, self._victims = self._victims, []
        if not self._has_steps_in_flight:
            for request in victims:
                self._preempt(request)

        # Next, the running requests.
        due = self.running.copy() if self.pp_size == 1 else next_microbatch(self.running, self.pp_size, last_sampled)
        had_pages = self._schedule_running(builder, due)

        # What is left of the budget goes to waiting requests.
        if had_pages and self.waiting:
            self._victims = self._admission.admit(builder)
            self.needs_preemption = bool(self._victims)

        self.move_pages()
        if not builder.requests:
            return None
        self._last_scheduled = step_id
        return builder.build(
            shared=self._cascade.groups(builder, self.running),
            finished_slots=self._allocator.take_finished_slots(),
            adapters=self.lora_slots.take_loads(),
        )

    def update_from_output(self, batch: ScheduledBatch, result: StepResult) -> None:
        step, has_drafter = batch.step, self._capacity.drafts > 0
        self._last_finished = step.id
        for row, (request, samples, tokens) in enumerate(zip(batch.requests, step.samples, result.tokens, strict=True)):
            request.num_output_placeholders -= samples
            if samples > 1:
                request.num_scheduled_tokens -= samples - len(tokens)  # the rejected drafts

            if request.finish is None:  # otherwise its end was seen a step late, and the row is dropped
                if has_drafter or samples > 1:
                    self._speculation.update(request, row, step, result)
                request.append_output(tokens, result.extras.get(row))
                if row in result.failures and request.finish is None:
                    request.finish = result.failures[row]
                if request.report_due:
                    self.requests.report(request)

            if request.finish is None:
                if len(request.tokens) == request.stop_length:
                    self._recompute(request)
            elif request.last_step == step.id:  # otherwise a step in flight still uses its slot and pages
                self._free(request)
        if NOT_A_NUMBER in result.failures.values():
            self.cache.flush()  # a NaN can spread to earlier tokens of its tile, whose pages others might share

    def prepare(self, request: Request) -> Finish | None:
        request.mark_spans(self._capacity, self._whole_media)
        error = self.lora_slots.provide(request)
        if self._length_scaling:
            request.scale_rope(self._length_scaling)
        if self._capacity.cross_pages and request.media and request.media[0].embeds:  # a KV transfer asks earlier
            return error or request.lay_out_encoder_outputs(self._capacity)
        return error

    def add(self, request: Request) -> None:
        self.requests.set_status(request, RequestStatus.WAITING)
        self.waiting.add(request)

    def abort(self, request: Request, finish: Finish) -> None:
        match request.status:
            case RequestStatus.WAITING | RequestStatus.PREEMPTED:
                self.waiting.discard(request)
                self.requests.finish(request, finish)
            case RequestStatus.RUNNING:
                self.requests.finish(request, finish)
                if request.last_step <= self._last_finished:
                    self._free(request)

    def retract(self) -> None:
        for request in list(reversed(self.running)):
            self._preempt(request)

    def flush(self) -> None:
        self.cache.flush()

    def move_pages(self) -> None:
        """Launches the offloads and loads that the cache has queued."""
        if self.cache.host and (moves := self.cache.host.take_moves()):
            assert self.offloader is not None
            self.offloader.move(moves)

    def load(self) -> SchedulerStats:
        used, cached = self.cache.occupancy(self.cache.pools)
        host_used, host_cached = self.cache.occupancy(self.cache.host.pools) if self.cache.host else (0, 0)
        return SchedulerStats(
            running=len(self.running),
            waiting=self.requests.num_waiting,
            used_tokens=used,
            cached_tokens=cached,
            usage=self.cache.usage,
            preemptions=self._preemptions,
            drafted_tokens=self._speculation.totals.proposed,
            accepted_drafts=self._speculation.totals.accepted,
            avg_spec_accept_length=self._speculation.accept_length,
            host_used_tokens=host_used,
            host_cached_tokens=host_cached,
            waiting_tokens=self.requests.waiting_tokens,
            adapters=self.lora_slots.in_use,
            recent_prompt_tokens=sum(length for length, _ in self._admission.recent_hits),
            recent_cached_tokens=sum(hit for _, hit in self._admission.recent_hits),
        )

    @property
    def _has_steps_in_flight(self) -> bool:
        return self._last_scheduled > self._last_finished

    def _new_builder(self, step_id: int) -> BatchBuilder:
        """While any request decodes, the time for prefill and for loading pages from the host is limited."""
        any_decoding, host = any(request.decoding for request in self.running), self.cache.host
        return BatchBuilder(
            step_id=step_id,
            budget=self._capacity.step_tokens,
            draft_budget=self._capacity.step_drafts,
            prefill_budget=PrefillBudget(self._cost if any_decoding else None),
            length=self._speculation.length(self.running),
            restorable=host.config.step_pages if host and any_decoding else None,
        )

    def _schedule_running(self, builder: BatchBuilder, due: dict[Request, Allocation]) -> bool:
        """Gives a row to each of `due` that needs one. Returns whether there were pages for all."""
        add_row, later, had_pages = self._allocator.add_row, len(due), True
        for request, allocation in due.items():
            later -= 1
            if not had_pages and request not in self.running:
                break  # it was preempted for an earlier one, and so were all after it
            if request.finish is None and len(request.tokens) + request.num_output_placeholders < request.stop_length:
                # One token is kept for each later request, so that none waits for another's prompt or drafts.
                budget = builder.budget - later
                if not add_row(builder, request, allocation, budget):
                    had_pages = False
                    self._preempt_for(builder, request, allocation, budget)
        return had_pages

    def _preempt_for(self, builder: BatchBuilder, request: Request, allocation: Allocation, budget: int) -> None:
        """Preempts from the end of `running`, until the request has its row or is preempted itself."""
        if self._has_steps_in_flight:
            self.needs_preemption = True
            return
        while True:
            last = next(reversed(self.running))
            self._preempt(last)
            if last is request or self._allocator.add_row(builder, request, allocation, budget):
                return

    def _preempt(self, request: Request) -> None:
        self._free(request)
        request.spec.num_valid_drafts = None
        request.output.preemptions += 1
        self._preemptions += 1
        self.requests.set_status(request, RequestStatus.PREEMPTED)
        self.waiting.add(request, first=True)

    def _recompute(self, request: Request) -> None:
        """Requeues a request that has outgrown its RoPE scaling. No step of its own was scheduled past that."""
        assert self._length_scaling and request.last_step == self._last_finished
        self._preempt(request)
        request.scale_rope(self._length_scaling)

    def _free(self, request: Request) -> None:
        self._allocator.free(request)
        self._admission.forget_refusal()
        self._victims = []  # what it held may be enough
