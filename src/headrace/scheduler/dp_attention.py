"""DP attention: one scheduler per rank, with its own requests and KV cache, behind one interface for the loop."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from headrace.contract.kv_transfer import KVOffloader
from headrace.contract.messages import Finish, RequestOutput
from headrace.contract.stats import SchedulerStats
from headrace.contract.step import Step, StepResult
from headrace.scheduler.batch import ScheduledBatch
from headrace.scheduler.queue import LOOKAHEAD
from headrace.scheduler.request import Request
from headrace.scheduler.scheduler import Scheduler

TOLERATED_IMBALANCE = 4  # extra requests that a rank may have over the emptiest, and still win by its prefix hit
IDLE = ScheduledBatch(Step(slots=[], query_lens=[], samples=[], ends=[]), [])


class DPScheduler:
    def __init__(self, schedulers: Sequence[Scheduler], offloaders: Sequence[KVOffloader] = ()) -> None:
        """The schedulers share their LoRA slots, since a token may be routed to the experts of any rank."""
        self.schedulers = schedulers
        self.offloaders = offloaders  # one for each rank, if there is a host cache
        self.slots = sum(each.slots for each in schedulers)
        self.stages = schedulers[0].stages
        self._waiting_for_lora: Request | None = None  # the head of some rank's queue, which found no LoRA slot
        self._waited = 0  # steps that it has waited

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

    def place(self, request: Request, dp_rank: int | None, incoming: Iterable[int] = ()) -> tuple[int, Finish | None]:
        """Prepares a new request, and picks its rank. `incoming` has the rank of each request that is still pending."""
        refusal, count = self.schedulers[0].prepare(request), len(self.schedulers)
        if dp_rank is None and count > 1:
            return self._choose(request, incoming), refusal
        return (dp_rank or 0) % count, refusal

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
        """Launches the offloads and loads that the caches have queued."""
        for scheduler, offloader in zip(self.schedulers, self.offloaders, strict=False):
            if scheduler.cache.host and (moves := scheduler.cache.host.take_moves()):
                offloader.move(moves)

    def take_outputs(self) -> list[RequestOutput]:
        return [output for each in self.schedulers for output in each.take_outputs()]

    def load(self) -> SchedulerStats:
        total = SchedulerStats.total([each.load() for each in self.schedulers], usage=max)
        return replace(total, adapters=self.schedulers[0].adapters.in_use)

    def schedule(self) -> list[ScheduledBatch]:
        """One batch for each rank, or none at all. Ranks synchronise in each MoE layer, so steps are padded alike."""
        if len(self.schedulers) > 1:
            self._reserve_lora_slot()
        batches = [each.schedule() for each in self.schedulers]
        nonempty = [batch for batch in batches if batch]
        if len(batches) == 1 or not nonempty:
            return nonempty
        tokens, rows, widest, outputs = map(max, zip(*(batch.step.extent for batch in nonempty), strict=True))
        adapters = {slot: adapter for batch in nonempty for slot, adapter in batch.step.adapters.items()}
        common = {"padded": (tokens, rows, widest, outputs), "adapters": adapters}
        return [
            ScheduledBatch(replace(step, **common), requests) for step, requests in (batch or IDLE for batch in batches)
        ]

    def sampling(self, batches: Sequence[ScheduledBatch]) -> None:
        for scheduler, batch in zip(self.schedulers, batches, strict=True):
            if batch.requests:
                scheduler.sampling()

    def update_from_output(self, attn_dp_rank: int, batch: ScheduledBatch, result: StepResult) -> None:
        self.schedulers[attn_dp_rank].update_from_output(batch, result)

    def _reserve_lora_slot(self) -> None:
        """Reserves a LoRA slot for a request that has long waited for one, or other ranks could keep them all."""
        lora_slots = self.schedulers[0].adapters
        firsts = [each.waiting.first for each in self.schedulers if each.waiting]
        firsts = [request for request in firsts if request.priority == max(each.priority for each in firsts)]
        lora_slots.awaited = None
        if self._waiting_for_lora not in firsts:
            self._waiting_for_lora = next(
                (request for request in firsts if not lora_slots.has_slot(request.adapter)), None
            )
            self._waited = 0
        self._waited += 1
        if self._waiting_for_lora and self._waited > LOOKAHEAD:
            lora_slots.awaited = self._waiting_for_lora.adapter

    def _choose(self, request: Request, incoming: Iterable[int]) -> int:
        """Of the ranks not much fuller than the rest, picks the longest prefix hit, and then the emptiest."""
        schedulers, coming = self.schedulers, Counter(incoming)
        counts = [len(each.running) + len(each.waiting) + coming[rank] for rank, each in enumerate(schedulers)]
        ranks = (rank for rank, count in enumerate(counts) if count <= min(counts) + TOLERATED_IMBALANCE)
        return max(ranks, key=lambda rank: (schedulers[rank].hit(request), -counts[rank]))
