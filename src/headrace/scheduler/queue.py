"""The requests that wait for a slot, and the policies that order them."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Literal

from headrace.cache import CacheManager
from headrace.scheduler.request import Request

LOOKAHEAD = 128
"""`lpm` ranks only this many requests, and passes over none more often, so its cost and unfairness are bounded."""


class WaitingQueue:
    def __init__(self, policy: Literal["fcfs", "lpm"], cache: CacheManager) -> None:
        self._policy = policy
        self._cache = cache
        self._requests: OrderedDict[Request, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._requests)

    def append(self, request: Request) -> None:
        self._requests[request] = None

    def prepend(self, request: Request) -> None:
        self._requests[request] = None
        self._requests.move_to_end(request, last=False)

    def discard(self, request: Request) -> None:
        self._requests.pop(request, None)

    def take(self, request: Request) -> None:
        for earlier in self._requests:
            if earlier is request:
                break
            earlier.passed_over += 1
        del self._requests[request]

    def candidates(self) -> Iterator[Request]:
        """Requests in the order of admission. The caller takes each before asking for the next, or stops."""
        while self._requests:
            if self._policy == "fcfs":
                yield next(iter(self._requests))
            else:
                yield from sorted(islice(self._requests, LOOKAHEAD), key=self._rank)

    def _rank(self, request: Request) -> tuple[int, int]:
        if request.preemptions or request.passed_over >= LOOKAHEAD:
            return (0, 0)
        return (1, -len(self._cache.match(request.tokens, request.cache_salt, request.reusable)))
