"""A scheduler for each lane, with its own requests and pages. To the loop they are one."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from headrace.contract.kv_transfer import KVOffloader
from headrace.contract.messages import Finish, RequestOutput, SchedulerStats
from headrace.contract.step import Step, StepResult
from headrace.scheduler.batch import ScheduledBatch
from headrace.scheduler.queue import LOOKAHEAD
from headrace.scheduler.request import Request
from headrace.scheduler.scheduler import Scheduler

TOLERATED_IMBALANCE = 4  # requests that a lane may have more than the emptiest, and still be chosen for its prefix
IDLE = ScheduledBatch(Step([], [], [], []), [])


class DPScheduler:
    def __init__(self, schedulers: Sequence[Scheduler], offloaders: Sequence[KVOffloader] = ()) -> None:
        """They share their adapters' places, since a token may meet the experts of any lane."""
        self.schedulers = schedulers
        self.offloaders = offloaders  # one for each, if there are host pages
        self.slots = sum(each.slots for each in schedulers)
        self.stages = schedulers[0].stages
        self._waiting_for_lora: Request | None = None  # the first in some lane's queue, whose adapter had no place
        self._waited = 0  # steps, by that one

    @property
    def running(self) -> int:
        return sum(len(each.running) for each in self.schedulers)

    @property
    def waiting(self) -> int:
        return sum(len(each.waiting) for each in self.schedulers)

    @property
    def idle(self) -> bool:
        return all(each.idle for each in self.schedulers)

    @property
    def needs_preemption(self) -> bool:
        return any(each.needs_preemption for each in self.schedulers)

    def add(self, request: Request, dp_rank: int | None = None) -> None:
        attn_dp_rank, refusal = self.place(request, dp_rank)
        self.schedulers[attn_dp_rank].add(request)
        if refusal:
            self.schedulers[attn_dp_rank].abort(request.id, refusal)

    def place(self, request: Request, dp_rank: int | None, promised: Iterable[int] = ()) -> tuple[int, Finish | None]:
        """Prepares a newcomer, and finds its lane. `promised` has the lane of each request that is on its way."""
        refusal, count = self.schedulers[0].prepare(request), len(self.schedulers)
        return self._choose(request, promised) if dp_rank is None and count > 1 else (dp_rank or 0) % count, refusal

    def abort(self, request_id: int, finish: Finish) -> None:
        for each in self.schedulers:
            each.abort(request_id, finish)

    def retract(self) -> None:
        for each in self.schedulers:
            each.retract()

    def flush(self) -> None:
        for each in self.schedulers:
            each.cache.flush()

    def move_pages(self) -> None:
        """Has the devices make the copies that the caches have decided on."""
        for scheduler, offloader in zip(self.schedulers, self.offloaders, strict=False):
            if scheduler.cache.host and (moves := scheduler.cache.host.take_moves()):
                offloader.move(moves)

    def take_outputs(self) -> list[RequestOutput]:
        return [output for each in self.schedulers for output in each.take_outputs()]

    def load(self) -> SchedulerStats:
        total = SchedulerStats.total([each.load() for each in self.schedulers], usage=max)
        return replace(total, adapters=self.schedulers[0].adapters.in_use)

    def schedule(self) -> list[ScheduledBatch]:
        """One for each lane, or none at all. Lanes meet in each layer of experts, so their steps get one shape."""
        if len(self.schedulers) > 1:
            self._reserve_place()
        plans = [each.schedule() for each in self.schedulers]
        num_scheduled_tokens = [plan for plan in plans if plan]
        if len(plans) == 1 or not num_scheduled_tokens:
            return num_scheduled_tokens
        tokens, rows, widest, outputs = map(max, zip(*(plan.step.extent for plan in num_scheduled_tokens), strict=True))
        adapters = {place: adapter for plan in num_scheduled_tokens for place, adapter in plan.step.adapters.items()}
        common = {"padded": (tokens, rows, widest, outputs), "adapters": adapters}
        return [
            ScheduledBatch(replace(step, **common), requests) for step, requests in (plan or IDLE for plan in plans)
        ]

    def sampling(self, plans: Sequence[ScheduledBatch]) -> None:
        for scheduler, plan in zip(self.schedulers, plans, strict=True):
            if plan.requests:
                scheduler.sampling()

    def update_from_output(self, attn_dp_rank: int, plan: ScheduledBatch, result: StepResult) -> None:
        self.schedulers[attn_dp_rank].update_from_output(plan, result)

    def _reserve_place(self) -> None:
        """A lane stops admitting for a request that has long lacked a place, but other lanes could still hold all."""
        places = self.schedulers[0].adapters
        firsts = [each.waiting.first for each in self.schedulers if each.waiting]
        firsts = [request for request in firsts if request.priority == max(each.priority for each in firsts)]
        places.awaited = None
        if self._waiting_for_lora not in firsts:
            self._waiting_for_lora = next((request for request in firsts if not places.has_room(request.adapter)), None)
            self._waited = 0
        self._waited += 1
        if self._waiting_for_lora and self._waited > LOOKAHEAD:
            places.awaited = self._waiting_for_lora.adapter

    def _choose(self, request: Request, promised: Iterable[int]) -> int:
        """Of those that are not much fuller than the rest, the one with the longest prefix, and then the emptiest."""
        schedulers, coming = self.schedulers, Counter(promised)
        counts = [
            len(each.running) + len(each.waiting) + coming[attn_dp_rank] for attn_dp_rank, each in enumerate(schedulers)
        ]
        ranks = (
            attn_dp_rank for attn_dp_rank, count in enumerate(counts) if count <= min(counts) + TOLERATED_IMBALANCE
        )
        return max(ranks, key=lambda attn_dp_rank: (schedulers[attn_dp_rank].hit(request), -counts[attn_dp_rank]))
