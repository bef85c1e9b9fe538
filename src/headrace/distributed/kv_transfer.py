"""Takes host pages to a rank of another engine. Each transfer has a thread and a Gloo pair, so it fails alone."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from headrace.config.parallel import RankArgs
from headrace.contract.kv_transfer import TransferSpec
from headrace.distributed.mesh import distributed, gloo_options
from headrace.distributed.stores import CLOSING_SECONDS, RendezvousStore, SharedStore, knock
from headrace.quoting import first_line

WATCH_SECONDS = 0.5
REMEMBERED_STORES = 256


class GlooKVTransport:
    def __init__(self, place: str, timeout_seconds: float) -> None:
        """The rank at the other end has the same `place` in its lane."""
        self._place = place
        self._timeout = timedelta(seconds=timeout_seconds)
        self._store_at = lru_cache(REMEMBERED_STORES)(SharedStore)
        self._threads: list[threading.Thread] = []

    def carry(
        self,
        transfer_spec: TransferSpec,
        pages: Sequence[Tensor],
        settle: Callable[[], None],
        outcome: Future[str | None],
    ) -> None:
        """`settle` waits until the device has done with the pages."""
        untouched = threading.Lock()  # taken by the first of two: the transfer, or the watcher that gives it up
        connected, given_up = threading.Event(), threading.Event()
        store = self._store_at(transfer_spec.host, transfer_spec.port)

        def watch() -> None:
            if (failure := self._watch(transfer_spec, connected)) and untouched.acquire(blocking=False):
                given_up.set()
                outcome.set_result(failure)

        def work() -> None:
            doorstep = failure = None
            threading.Thread(target=watch, name="headrace-courier", daemon=True).start()
            try:
                doorstep = RendezvousStore(store.connection(), f"{transfer_spec.ticket}/{self._place}", given_up)
                pair = self._connect(transfer_spec, doorstep)
            except (RuntimeError, OSError) as error:
                failure = first_line(error)
            connected.set()
            if untouched.acquire(blocking=False):
                outcome.set_result(failure or self._pass(pair, transfer_spec.sends, pages, settle))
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

    def _watch(self, transfer_spec: TransferSpec, connected: threading.Event) -> str | None:
        """Connecting cannot be interrupted, and may not notice that the prefill server hangs or has gone."""
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not connected.wait(WATCH_SECONDS):
            if time.monotonic() > deadline:
                return "the other side did not connect in time"
            try:
                knock(transfer_spec.host, transfer_spec.port)
            except OSError as error:
                return first_line(error)
        return None

    def _connect(self, transfer_spec: TransferSpec, doorstep: RendezvousStore) -> Any:
        options = gloo_options(
            RankArgs(host=transfer_spec.toward, port=transfer_spec.port).own_address(), self._timeout
        )
        options._threads = 1
        return distributed.ProcessGroupGloo(doorstep, int(transfer_spec.sends), 2, options)

    def _pass(self, pair: Any, sends: bool, pages: Sequence[Tensor], settle: Callable[[], None]) -> str | None:
        """Gloo closes the pair on any failure, so nothing is written after this has returned."""
        post, peer = (pair.send, 0) if sends else (pair.recv, 1)
        nothing, receipt = torch.empty(0), len(pages) + 1
        try:
            settle()
            works = [post([page], peer, tag) for tag, page in enumerate([*pages, nothing])]
            if sends:  # it stays until it is told that all has come, or its leaving could cut that short
                works.append(pair.recv([nothing], peer, receipt))
            # If the peer dies, Gloo fails every message but one that is partly through. An empty one never is.
            for work in reversed(works):
                work.wait(self._timeout)
            if not sends:
                pair.send([nothing], peer, receipt).wait(self._timeout)
        except RuntimeError as error:
            return first_line(error)
        return None
