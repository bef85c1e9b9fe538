"""The watchdog, which gives the engine up if it is silent while it has work (--watchdog-timeout)."""

import asyncio
import time
from collections.abc import Callable


class Watchdog:
    def __init__(self, timeout: float, is_busy: Callable[[], bool], fail: Callable[[str], None]) -> None:
        self.last_heard = time.monotonic()
        self._timeout = timeout
        self._is_busy = is_busy
        self._fail = fail
        self._timer: asyncio.TimerHandle | None = None

    def arm(self) -> None:
        """Call it when the engine is given work, before that work counts in `is_busy`."""
        if not self._is_busy():
            self.last_heard = time.monotonic()  # the engine was idle, so its silence does not count
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._check)

    def _check(self) -> None:
        self._timer = None
        if not self._is_busy():
            return
        if (remaining := self.last_heard + self._timeout - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(remaining, self._check)
        else:
            self._fail(f"The engine hangs: no step has finished in {self._timeout:g} seconds (--watchdog-timeout).")
