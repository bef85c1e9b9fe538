"""Takes host pages to a rank of another engine. Each transfer has a thread and a Gloo pair, so it fails alone."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from headrace.contract.layout import Seat
from headrace.contract.pages import Shipment

distributed: Any = torch.distributed  # what it has depends on how torch was built

CLOSING_SECONDS = 1.0


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Doorstep(distributed.Store):  # type: ignore[misc]
    """Where two ranks leave their addresses. It remembers this one's, to clear it away."""

    def __init__(self, shipment: Shipment, place: str, timeout: timedelta) -> None:
        super().__init__()
        store = distributed.TCPStore(shipment.host, shipment.port, timeout=timeout)
        self._store = distributed.PrefixStore(f"{shipment.ticket}/{place}", store)
        self._keys: list[str] = []

    def set(self, key: str, value: bytes) -> None:
        self._keys.append(key)
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return bytes(self._store.get(key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys)

    def clear(self) -> None:
        with suppress(RuntimeError):  # its server has gone
            for key in self._keys:
                self._store.delete_key(key)


class Courier:
    def __init__(self, place: str, timeout_seconds: float) -> None:
        """The rank at the other end has the same `place` in its lane."""
        self._place = place
        self._timeout = timedelta(seconds=timeout_seconds)
        self._threads: list[threading.Thread] = []

    def carry(
        self, shipment: Shipment, pages: Sequence[Tensor], settle: Callable[[], None], outcome: Future[str | None]
    ) -> None:
        """`settle` waits until the device has done with the pages."""
        untouched = threading.Lock()  # taken by the first of two: the transfer, or the timer that gives it up

        def give_up() -> None:
            if untouched.acquire(blocking=False):
                outcome.set_result("the other side did not connect in time")

        def work() -> None:
            doorstep = failure = None
            timer = threading.Timer(self._timeout.total_seconds(), give_up)  # a store that hangs has no timeout
            timer.daemon = True
            timer.start()
            try:
                pair = self._connect(shipment, doorstep := Doorstep(shipment, self._place, self._timeout))
            except (RuntimeError, OSError) as error:
                failure = first_line(error)
            timer.cancel()
            if untouched.acquire(blocking=False):
                outcome.set_result(failure or self._pass(pair, shipment.sends, pages, settle))
            if doorstep is not None:
                doorstep.clear()

        # Not an executor's, which Python would wait for at exit.
        thread = threading.Thread(target=work, name="headrace-courier", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def close(self) -> None:
        """What cannot be interrupted is left behind."""
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _connect(self, shipment: Shipment, doorstep: Doorstep) -> Any:
        address = Seat(host=shipment.toward, port=shipment.port).own_address()
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=address)]
        options._timeout, options._threads = self._timeout, 1
        return distributed.ProcessGroupGloo(doorstep, int(shipment.sends), 2, options)

    def _pass(self, pair: Any, sends: bool, pages: Sequence[Tensor], settle: Callable[[], None]) -> str | None:
        """Gloo closes the pair on any failure, so nothing is written after this has returned."""
        post, peer = (pair.send, 0) if sends else (pair.recv, 1)
        try:
            settle()
            for work in [post([page], peer, tag) for tag, page in enumerate(pages)]:
                work.wait(self._timeout)
            # The sender stays until it is told that all has come, or its leaving could cut that short.
            (pair.recv if sends else pair.send)([torch.zeros(1)], peer, len(pages)).wait(self._timeout)
        except RuntimeError as error:
            return first_line(error)
        return None
