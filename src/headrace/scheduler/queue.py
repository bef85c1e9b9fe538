"""The waiting queue, and its scheduling policies: FCFS and LPM (longest prefix match)."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Literal

from headrace.kv_cache import KVCacheManager, Node
from headrace.scheduler.request import Request, RequestStatus

LOOKAHEAD = 128
"""Admission looks at only so many requests, and none is passed over more often, so cost and unfairness are bounded."""


def may_be_passed(request: Request) -> bool:
    return request.passed_over < LOOKAHEAD


class WaitingQueue:
    """One queue for each priority. The policy orders requests within the highest."""

    def __init__(self, policy: Literal["fcfs", "lpm"], cache: KVCacheManager) -> None:
        self._policy = policy
        self._tree = cache.tree
        self._page_size = cache.page_size
        # No queue is empty. Each request maps to the last node of its prefix, as `lpm` last saw it.
        self._queues: dict[int, OrderedDict[Request, Node]] = {}
        self.version = 0  # changes whenever another request may have become the next
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def top_priority(self) -> int:
        return max(self._queues)

    @property
    def first(self) -> Request:
        return next(iter(self._queues[self.top_priority]))

    def front(self) -> Iterator[Request]:
        """The requests that may be admitted next, in queue order."""
        return islice(self._queues[self.top_priority], LOOKAHEAD)

    def add(self, request: Request, first: bool = False) -> None:
        queue = self._queues.setdefault(request.priority, OrderedDict())
        queue[request] = self._tree.root
        queue.move_to_end(request, last=not first)
        self._length += 1
        if first or len(queue) <= LOOKAHEAD:
            self.version += 1

    def discard(self, request: Request) -> None:
        queue = self._queues.get(request.priority)
        if queue and request in queue:
            del queue[request]
            self._length -= 1
            self.version += 1
            if not queue:
                del self._queues[request.priority]

    def take(self, request: Request, aside: Iterable[Request]) -> None:
        """Removes an admitted request. Those in `aside` came before it, and will be put back."""
        for earlier in chain(aside, self._queues[request.priority]):
            if earlier is request:
                break
            earlier.passed_over += 1
        self.discard(request)

    def candidates(self) -> Iterator[Request]:
        """Requests in the order of admission. The caller takes each before asking for the next, or stops."""
        while self._queues:
            if self._policy == "fcfs":
                yield self.first
            else:
                yield from sorted(self.front(), key=self._rank)

    def _rank(self, request: Request) -> tuple[int, int]:
        if request.status is RequestStatus.PREEMPTED or not may_be_passed(request):
            return (0, 0)
        queue, pages = self._queues[request.priority], request.reusable // self._page_size
        node = queue[request] = self._tree.follow(queue[request], request.tokens, request.salts, pages)
        return (1, -node.depth)
