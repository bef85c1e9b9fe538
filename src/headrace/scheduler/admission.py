"""Admission: which waiting requests join a step, once the running ones have their rows."""

from collections import deque
from enum import Enum, auto

from headrace.contract.kv_cache import EngineLimits
from headrace.kv_cache import KVCacheManager, Node, RequestPages
from headrace.scheduler.allocator import Allocator
from headrace.scheduler.batch import BatchBuilder
from headrace.scheduler.lora_slots import LoRASlots
from headrace.scheduler.priorities import choose_victims, outranked_users
from headrace.scheduler.queue import LOOKAHEAD, WaitingQueue, may_be_passed
from headrace.scheduler.request import Request, RequestStatus
from headrace.scheduler.request_table import RequestTable

RECENT_PROMPTS = 100  # the window of the cache hit rate


class Verdict(Enum):
    ADMIT = auto()
    SKIP = auto()  # later requests may pass it in this step, and it keeps its position in the queue
    STOP = auto()  # this step takes no more requests
    BLOCKED = auto()  # nor will later steps, until a running request ends or is preempted


class Admission:
    def __init__(
        self,
        capacity: EngineLimits,
        *,
        requests: RequestTable,
        waiting: WaitingQueue,
        allocator: Allocator,
        cache: KVCacheManager,
        lora_slots: LoRASlots,
    ) -> None:
        self.recent_hits: deque[tuple[int, int]] = deque(maxlen=RECENT_PROMPTS)  # (prompt tokens, cached tokens)
        self._step_tokens = capacity.step_tokens
        # Each running request must get a token in each step, so there are never more of them than the budget.
        self._max_running = min(capacity.slots, capacity.step_tokens)
        self._requests = requests
        self._waiting = waiting
        self._allocator = allocator
        self._cache = cache
        self._lora_slots = lora_slots
        self._refused_at: tuple[int, int] | None = None  # (queue version, available pages) when pages last lacked
        self._skipped: list[Request] = []  # out of the queue while `admit` runs
        self._waiting_for_lora = 0  # how many of those lack a LoRA slot

    def admit(self, builder: BatchBuilder) -> list[Request]:
        """Adds waiting requests to the step. Returns the running ones that block a request of higher priority."""
        candidates, verdict = self._waiting.candidates(), Verdict.ADMIT
        while verdict in (Verdict.ADMIT, Verdict.SKIP):
            verdict = self._check_room(builder) or self._try_admit(builder, next(candidates))
        victims = []
        if verdict is Verdict.BLOCKED:
            victims = choose_victims(self._waiting, self._allocator.running, self._lora_slots)
        while self._skipped:
            self._waiting.add(self._skipped.pop(), first=True)
        self._waiting_for_lora = 0
        return victims

    def forget_refusal(self) -> None:
        """Call this when a request stops running, since fewer spare pages are then needed."""
        self._refused_at = None

    @property
    def _num_admitted(self) -> int:
        """A request that is skipped for one step keeps its claim to a slot. One that waits for a LoRA slot does not."""
        return len(self._allocator.running) + len(self._skipped) - self._waiting_for_lora

    def _check_room(self, builder: BatchBuilder) -> Verdict | None:
        """The checks that any request would fail. They come first, since choosing the next request takes time."""
        if self._num_admitted >= self._max_running or self._still_refused():
            return Verdict.BLOCKED
        if builder.budget == 0 or builder.prefill_budget.spent or builder.closed:
            return Verdict.STOP
        if not self._waiting or self._waiting_for_lora == LOOKAHEAD:
            return Verdict.STOP
        return None

    def _try_admit(self, builder: BatchBuilder, request: Request) -> Verdict:
        cache = self._cache
        # Priority: a request may pass only its equals, or it would be admitted just to be preempted.
        if self._skipped and request.priority < self._skipped[0].priority:
            return Verdict.STOP

        # A LoRA slot.
        if not self._lora_slots.has_slot(request.adapter):
            return self._wait_for_lora(request)

        # The token budget, if the first tokens to compute cannot be split.
        prefix = cache.match(request.tokens, request.salts, request.reusable)
        if not request.chunk(len(prefix) * cache.page_size, 1, builder.budget):
            return Verdict.STOP

        # The prefix's recurrent state, which this step may have yet to write.
        if not cache.is_ready(prefix):
            return self._skip(request)

        # Pages. A spare one for each running request keeps this one from being preempted straight away.
        request_pages = cache.acquire(prefix, request.tokens, request.salts, request.encoder_sequences)
        if not cache.can_allocate(request_pages, len(request.tokens), self._step_tokens, self._num_admitted):
            cache.release(request_pages)
            self._refused_at = (self._waiting.version, cache.available)
            return Verdict.BLOCKED

        # The part of the prefix that only the host has.
        if not self._restore(builder, request, request_pages, prefix):
            cache.release(request_pages)
            return Verdict.STOP

        self._start(builder, request, request_pages)
        return Verdict.ADMIT

    def _still_refused(self) -> bool:
        """Whether nothing has changed since pages last lacked. Trying again costs time in the prompt's length."""
        if self._refused_at is None:
            return False
        version, available = self._refused_at
        return version == self._waiting.version and self._cache.available <= available

    def _wait_for_lora(self, request: Request) -> Verdict:
        if not may_be_passed(request):
            return Verdict.BLOCKED
        # Those that are skipped all have one priority, so if the first cannot preempt for a LoRA slot, none can.
        if not self._waiting_for_lora and outranked_users(request.priority, self._allocator.running, self._lora_slots):
            return Verdict.BLOCKED
        self._waiting_for_lora += 1
        return self._skip(request)

    def _skip(self, request: Request) -> Verdict:
        self._waiting.discard(request)
        self._skipped.append(request)
        return Verdict.SKIP

    def _restore(
        self, builder: BatchBuilder, request: Request, request_pages: RequestPages, prefix: list[Node]
    ) -> bool:
        """Loads the prefix from the host, and returns whether that is done. A long one is spread over steps."""
        indices, whole = self._cache.restore(request_pages, prefix, builder.restorable)
        if indices:
            request.output.restored |= set(indices)
            if builder.restorable is not None:
                builder.restorable -= len(indices)
        return whole

    def _start(self, builder: BatchBuilder, request: Request, request_pages: RequestPages) -> None:
        self._waiting.take(request, self._skipped)
        if self._waiting:
            self._cache.mark_fork(request_pages, request.tokens, self._waiting.first.tokens)
        if request.status is RequestStatus.WAITING:  # after a preemption, a hit is on its own pages
            request.output.record_admission(request_pages.length, self._cache.page_size)
            self.recent_hits.append((request.prompt_length, request.output.cached_tokens))
        self._requests.set_status(request, RequestStatus.RUNNING)
        self._allocator.allocate(builder, request, request_pages)
