"""DP attention: one scheduler for each rank, with its own requests and KV cache, which the loop sees as one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from headrace.contract.dp_attention import DPStep, DPStepResult
from headrace.contract.messages import Finish
from headrace.contract.stats import SchedulerStats
from headrace.contract.step import Step, StepResult
from headrace.scheduler.batch import ScheduledBatch
from headrace.scheduler.lora_slots import NO_ADAPTER
from headrace.scheduler.queue import may_be_passed
from headrace.scheduler.request import Request
from headrace.scheduler.scheduler import Scheduler

TOLERATED_IMBALANCE = 4  # extra requests that a rank may have over the emptiest, and still win by its prefix hit
IDLE = ScheduledBatch(Step(slots=[], query_lens=[], samples=[], ends=[]), [])


class DPScheduler:
    """`SchedulerInterface` documents its methods."""

    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        """They must share a request table, and LoRA slots, since a token may be routed to the experts of any rank."""
        self.schedulers = schedulers
        self.requests = schedulers[0].requests
        self.slots = sum(each.slots for each in schedulers)
        self.pp_size = schedulers[0].pp_size
        self.needs_preemption = False
        self._lora_slots = schedulers[0].lora_slots
        self._starved: Request | None = None  # it waits for a LoRA slot, and may be passed no more

    @property
    def num_running(self) -> int:
        return sum(each.num_running for each in self.schedulers)

    @property
    def idle(self) -> bool:
        return all(each.idle for each in self.schedulers)

    def schedule(self, step_id: int, last_sampled: int) -> ScheduledBatch | None:
        self._reserve_lora_slot()
        batches = [each.schedule(step_id, last_sampled) or IDLE for each in self.schedulers]
        self.needs_preemption = any(each.needs_preemption for each in self.schedulers)
        steps = [batch.step for batch in batches if batch.requests]
        if not steps:
            return None
        self._count_lora_passes(batches)
        # Ranks meet in each MoE layer, so all run a step of one shape, with the same adapters.
        tokens, rows, widest, outputs = map(max, zip(*(step.extent for step in steps), strict=True))
        adapters = {slot: adapter for step in steps for slot, adapter in step.adapters.items()}
        ranks = [
            replace(batch.step, id=step_id, padded=(tokens, rows, widest, outputs), adapters=adapters)
            for batch in batches
        ]
        return ScheduledBatch(DPStep.join(ranks), [request for batch in batches for request in batch.requests])

    def update_from_output(self, batch: ScheduledBatch, result: StepResult) -> None:
        assert isinstance(batch.step, DPStep) and isinstance(result, DPStepResult)
        requests = iter(batch.requests)
        for scheduler, step, own_result in zip(self.schedulers, batch.step.ranks, result.ranks, strict=True):
            if step.slots:
                scheduler.update_from_output(ScheduledBatch(step, list(islice(requests, len(step.slots)))), own_result)

    def prepare(self, request: Request) -> Finish | None:
        return self.schedulers[0].prepare(request)  # the result is the same on any rank

    def add(self, request: Request) -> None:
        request.dp_rank = choose_rank(self.schedulers, request)
        self.schedulers[request.dp_rank].add(request)

    def abort(self, request: Request, finish: Finish) -> None:
        assert request.dp_rank is not None
        self.schedulers[request.dp_rank].abort(request, finish)

    def retract(self) -> None:
        for each in self.schedulers:
            each.retract()

    def flush(self) -> None:
        for each in self.schedulers:
            each.flush()

    def load(self) -> SchedulerStats:
        return replace(
            SchedulerStats.total([each.load() for each in self.schedulers]),
            waiting=self.requests.num_waiting,  # these three are shared, so they do not add up
            waiting_tokens=self.requests.waiting_tokens,
            adapters=self._lora_slots.in_use,
        )

    def _count_lora_passes(self, batches: Sequence[ScheduledBatch]) -> None:
        """A request that lacks a LoRA slot is also passed over by those that other ranks admit to one."""
        claims = [sum(new.adapter != NO_ADAPTER for new in batch.step.new_requests) for batch in batches]
        for scheduler, own_claims in zip(self.schedulers, claims, strict=True):
            passes = sum(claims) - own_claims
            if not (passes and scheduler.waiting):
                continue
            for request in scheduler.waiting.front():
                if not self._lora_slots.has_slot(request.adapter):
                    request.passed_over += passes

    def _reserve_lora_slot(self) -> None:
        """Once such a request may be passed no more, it holds up the other ranks as well as its own."""
        firsts = [each.waiting.first for each in self.schedulers if each.waiting]
        top_priority = max((request.priority for request in firsts), default=0)
        starved = [request for request in firsts if request.priority == top_priority and not may_be_passed(request)]
        if self._starved not in starved:
            self._lora_slots.reserved = None
            self._starved = next((each for each in starved if not self._lora_slots.has_slot(each.adapter)), None)
            if self._starved:
                self._lora_slots.reserved = self._starved.adapter


def choose_rank(schedulers: Sequence[Scheduler], request: Request, incoming: Iterable[int] = ()) -> int:
    """The rank for a prepared request. `incoming` has the rank of each request that is on its way to a queue.

    Of the ranks not much fuller than the rest, it picks the longest prefix hit, and then the emptiest.
    """
    if request.dp_rank is not None:
        return request.dp_rank % len(schedulers)
    if len(schedulers) == 1:
        return 0
    coming = Counter(incoming)
    counts = [len(each.running) + len(each.waiting) + coming[rank] for rank, each in enumerate(schedulers)]

    def merit(rank: int) -> tuple[int, int]:
        prefix = schedulers[rank].cache.match(request.tokens, request.salts, request.reusable)
        return len(prefix), -counts[rank]

    return max((rank for rank, count in enumerate(counts) if count <= min(counts) + TOLERATED_IMBALANCE), key=merit)
