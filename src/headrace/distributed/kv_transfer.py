"""KV transfer over Gloo, for PD disaggregation. Each transfer has its own thread and Gloo pair, so it fails alone."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from headrace.contract.kv_transfer import TransferSpec
from headrace.distributed.process_groups import gloo_group
from headrace.distributed.sockets import own_address
from headrace.distributed.stores import CLOSING_SECONDS, RendezvousStore, SharedStore, probe_port
from headrace.quoting import first_line

WATCH_SECONDS = 0.5
MAX_CACHED_STORES = 256


class GlooKVTransport:
    def __init__(self, rank_key: str, timeout_seconds: float) -> None:
        """The peer has the same `rank_key`: its pipeline stage and TP rank within its DP-attention rank."""
        self._rank_key = rank_key
        self._timeout = timedelta(seconds=timeout_seconds)
        self._store_at = lru_cache(MAX_CACHED_STORES)(SharedStore)
        self._threads: list[threading.Thread] = []

    def transfer(
        self,
        spec: TransferSpec,
        pages: Sequence[Tensor],
        synchronize: Callable[[], None],
        outcome: Future[str | None],
    ) -> None:
        """Sends or receives host pages. `synchronize` waits until the device has finished with them."""
        claim = threading.Lock()  # taken by the first of two: the transfer, or the watcher that gives it up
        connected, cancelled = threading.Event(), threading.Event()
        store = self._store_at(spec.host, spec.port)

        def watch() -> None:
            if (failure := self._watch(spec, connected)) and claim.acquire(blocking=False):
                cancelled.set()
                outcome.set_result(failure)

        def work() -> None:
            rendezvous = failure = None
            threading.Thread(target=watch, name="headrace-kv-transfer", daemon=True).start()
            try:
                rendezvous = RendezvousStore(store.connection(), f"{spec.ticket}/{self._rank_key}", cancelled)
                pair = self._connect(spec, rendezvous)
            except (RuntimeError, OSError) as error:
                failure = first_line(error)
            connected.set()
            if claim.acquire(blocking=False):
                outcome.set_result(failure or self._transfer(pair, spec.sends, pages, synchronize))
            if rendezvous is not None:
                rendezvous.clear()

        # Not a thread pool's, which Python would join at exit.
        thread = threading.Thread(target=work, name="headrace-kv-transfer", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def close(self) -> None:
        """Threads that cannot be interrupted are abandoned."""
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _watch(self, spec: TransferSpec, connected: threading.Event) -> str | None:
        """Connecting cannot be interrupted, and may not notice that the prefill server hangs or has gone."""
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not connected.wait(WATCH_SECONDS):
            if time.monotonic() > deadline:
                return "the other side did not connect in time"
            try:
                probe_port(spec.host, spec.port)
            except OSError as error:
                return first_line(error)
        return None

    def _connect(self, spec: TransferSpec, rendezvous: RendezvousStore) -> Any:
        address = own_address(spec.toward, spec.port)
        return gloo_group(rendezvous, int(spec.sends), 2, self._timeout, address, threads=1)

    def _transfer(self, pair: Any, sends: bool, pages: Sequence[Tensor], synchronize: Callable[[], None]) -> str | None:
        """Gloo closes the pair on any failure, so nothing is written after this has returned."""
        post, peer = (pair.send, 0) if sends else (pair.recv, 1)
        empty, ack_tag = torch.empty(0), len(pages) + 1
        try:
            synchronize()
            works = [post([page], peer, tag) for tag, page in enumerate([*pages, empty])]
            if sends:  # waits for the ack, since closing the pair early could truncate the transfer
                works.append(pair.recv([empty], peer, ack_tag))
            # If the peer dies, Gloo fails every message but one that is partly through. An empty one never is.
            for work in reversed(works):
                work.wait(self._timeout)
            if not sends:
                pair.send([empty], peer, ack_tag).wait(self._timeout)
        except RuntimeError as error:
            return first_line(error)
        return None
