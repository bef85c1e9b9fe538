"""The requests that wait for a slot, and the policies that order them."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Literal

from headrace.kv_cache import KVCacheManager, Node
from headrace.scheduler.request import Request

LOOKAHEAD = 128
"""Admission looks at only so many requests, and none is passed over more often, so cost and unfairness are bounded."""


def may_be_passed(request: Request) -> bool:
    return request.passed_over < LOOKAHEAD


class WaitingQueue:
    """A line for each priority. The policy orders requests within the highest."""

    def __init__(self, policy: Literal["fcfs", "lpm"], cache: KVCacheManager) -> None:
        self._policy = policy
        self._tree = cache.tree
        self._page_size = cache.page_size
        # None is empty. With each request stands the end of its prefix in the tree, as `lpm` last saw it.
        self._lines: dict[int, OrderedDict[Request, Node]] = {}
        self.version = 0  # changes whenever another request may have become the next
        self.tokens = 0  # of all that wait
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def top_priority(self) -> int:
        return max(self._lines)

    @property
    def first(self) -> Request:
        return next(iter(self._lines[self.top_priority]))

    def front(self) -> Iterator[Request]:
        """Those that may be admitted next, in the order of their turns."""
        return islice(self._lines[self.top_priority], LOOKAHEAD)

    def add(self, request: Request, first: bool = False) -> None:
        line = self._lines.setdefault(request.priority, OrderedDict())
        line[request] = self._tree.root
        line.move_to_end(request, last=not first)
        self._length += 1
        self.tokens += len(request.tokens)
        self.version += first or len(line) <= LOOKAHEAD

    def discard(self, request: Request) -> None:
        line = self._lines.get(request.priority)
        if line and request in line:
            del line[request]
            self._length -= 1
            self.tokens -= len(request.tokens)
            self.version += 1
            if not line:
                del self._lines[request.priority]

    def take(self, request: Request, aside: Iterable[Request]) -> None:
        """Those `aside` came before it, and will be put back."""
        for earlier in chain(aside, self._lines[request.priority]):
            if earlier is request:
                break
            earlier.passed_over += 1
        self.discard(request)

    def candidates(self) -> Iterator[Request]:
        """Requests in the order of admission. The caller takes each before asking for the next, or stops."""
        while self._lines:
            if self._policy == "fcfs":
                yield self.first
            else:
                yield from sorted(self.front(), key=self._rank)

    def _rank(self, request: Request) -> tuple[int, int]:
        if request.preemptions or not may_be_passed(request):
            return (0, 0)
        line, pages = self._lines[request.priority], request.reusable // self._page_size
        node = line[request] = self._tree.follow(line[request], request.tokens, request.salts, pages)
        return (1, -node.depth)
