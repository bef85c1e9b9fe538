"""The memory budget for request bodies (--max-buffered-bytes). A body counts from arrival to the response's end."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.types import Scope

from headrace.errors import RequestError

SMALL_BYTES = 256 << 10
LARGE_SHARE = 0.75  # of the budget. The rest is kept for small calls
SLOW_SECONDS = 5.0
SCOPE_KEY = "headrace.reservation"
EXHAUSTED = "The server holds too many bytes of other calls (--max-buffered-bytes). Try again."


class BodyBudget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.uploads: dict[BodyReservation, asyncio.Timeout] = {}  # those whose bodies are still coming

    @contextmanager
    def reserve(self, scope: Scope) -> Iterator[None]:
        """Within the block, `reservation_of` finds the call's share."""
        reservation = scope[SCOPE_KEY] = BodyReservation(self)
        try:
            yield
        finally:
            reservation.release()


class BodyReservation:
    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._size = 0
        self._began = time.monotonic()
        self._evicted = False

    @asynccontextmanager
    async def uploading(self) -> AsyncIterator[None]:
        """Within the block, another call that needs the memory may evict this one."""
        try:
            async with asyncio.timeout(None) as self._budget.uploads[self]:
                yield
        except TimeoutError:
            raise RequestError(EXHAUSTED, 503) from None
        finally:
            self._budget.uploads.pop(self, None)

    def grow_to(self, size: int) -> None:
        """Unfinished uploads give way: slow ones first, and then the largest. A call that is alone always fits."""
        if self._evicted:
            raise RequestError(EXHAUSTED, 503)
        if size <= self._size:
            return
        budget = self._budget
        budget.used += size - self._size
        self._size = size
        limit = budget.limit if size <= SMALL_BYTES else budget.limit * LARGE_SHARE
        while budget.used > max(limit, size):
            slow_before = time.monotonic() - SLOW_SECONDS
            holders = [each for each in budget.uploads if each._size and each is not self]
            victim = max(holders, key=lambda each: (each._began < slow_before, each._size), default=None)
            if victim is None or (victim._began >= slow_before and victim._size <= size):
                self.release()
                raise RequestError(EXHAUSTED, 503)
            victim._evict()

    def release(self) -> None:
        self._budget.used -= self._size
        self._size = 0

    def _evict(self) -> None:
        self._evicted = True
        self._budget.uploads.pop(self).reschedule(0)
        self.release()


def reservation_of(scope: Scope) -> BodyReservation:
    reservation: BodyReservation = scope[SCOPE_KEY]
    return reservation
