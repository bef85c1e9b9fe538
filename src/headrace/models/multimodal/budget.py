"""A memory budget for multimodal preprocessing: bounds the bytes that its threads hold at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class MemoryBudget:
    """A semaphore that counts bytes. Work that needs more than all of them runs alone."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._free = total
        self._next = threading.Lock()  # held by the next waiter, so that smaller ones cannot starve it
        self._freed = threading.Condition()

    @contextmanager
    def reserve(self, nbytes: int) -> Iterator[None]:
        nbytes = min(nbytes, self._total)
        with self._next, self._freed:
            self._freed.wait_for(lambda: self._free >= nbytes)
            self._free -= nbytes
        try:
            yield
        finally:
            with self._freed:
                self._free += nbytes
                self._freed.notify()
