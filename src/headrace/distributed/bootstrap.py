"""The PD disaggregation bootstrap server: a TCPStore with a message queue for the prefill server and each peer."""

import ipaddress
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import DecodeError, msgpack

from headrace.contract.kv_transfer import PREFILL, BootstrapMessage
from headrace.distributed.process_groups import distributed
from headrace.distributed.stores import CLOSING_SECONDS, CONNECT_TIMEOUT, POLL_SECONDS, probe_port
from headrace.errors import RequestError
from headrace.quoting import first_line

IDLE_SECONDS = 1.0  # between polls, once `receive` has not been called for that long

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class StoreChannel:
    """A `BootstrapChannel`. A store can hang, so only a thread of its own ever touches it."""

    def __init__(self, host: str, port: int, allowed: Sequence[Network] | None, server: Any = None) -> None:
        """With `allowed`, the host must have an address among those. A `server` lives as long as the channel."""
        self.connected = False
        self.address = self.own_address = host
        self.port = port
        self.failure: Exception | None = None
        self._allowed = allowed
        self._server = server
        self._queue = PREFILL if server is not None else uuid.uuid4().hex
        self._outbox: deque[tuple[str, BootstrapMessage]] = deque()
        self._inbox: deque[tuple[str, BootstrapMessage]] = deque()
        self._last_receive = time.monotonic()
        self._wakeup = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="headrace-bootstrap", daemon=True)
        self._thread.start()

    @classmethod
    def serve(cls, listener: socket.socket) -> "StoreChannel":
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        server = distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return cls(host, port, None, server)

    def send(self, queue: str, message: BootstrapMessage) -> None:
        self._outbox.append((queue, message))
        self._wakeup.set()

    def receive(self) -> Iterator[tuple[str, BootstrapMessage]]:
        last, self._last_receive = self._last_receive, time.monotonic()
        if self._last_receive - last > IDLE_SECONDS / 2:
            self._wakeup.set()
        while self._inbox:
            yield self._inbox.popleft()

    def close(self) -> None:
        self._closed = True
        self._wakeup.set()
        self._thread.join(CLOSING_SECONDS)
        self._server = None

    def _run(self) -> None:
        try:
            store = self._connect()
            self.connected = True
            while not self._closed:
                self._wakeup.wait(
                    POLL_SECONDS if time.monotonic() - self._last_receive < IDLE_SECONDS else IDLE_SECONDS
                )
                self._wakeup.clear()
                self._exchange(store)
            self._exchange(store)  # sends what is still queued
        except RequestError as error:
            self.failure = error
        except (RuntimeError, OSError, UnicodeError) as error:
            self.failure = ConnectionError(f"{self.address}:{self.port} is out of reach: {first_line(error)}")

    def _exchange(self, store: Any) -> None:
        while self._outbox:
            queue, message = self._outbox.popleft()
            store.queue_push(queue, msgpack.encode((self._queue, message)))
        while store.check([self._queue]):  # `queue_len` would hold the GIL for as long as the store hangs
            try:
                self._inbox.append(
                    msgpack.decode(store.queue_pop(self._queue, False), type=tuple[str, BootstrapMessage])
                )
            except DecodeError:
                continue  # from another version, whose requests will time out

    def _connect(self) -> Any:
        """The name is looked up once, so the address that is checked is the one that is used."""
        found = [str(each[4][0]) for each in socket.getaddrinfo(self.address, self.port, type=socket.SOCK_STREAM)]
        if not (addresses := list(filter(self._allows, found))):
            raise RequestError(f"bootstrap_host {self.address} is not within --disaggregation-prefill-networks.")
        for address in addresses:
            try:
                self.address, self.own_address = address, probe_port(address, self.port)
                break
            except OSError:
                if address == addresses[-1]:
                    raise
        return distributed.TCPStore(self.address, self.port, timeout=CONNECT_TIMEOUT)

    def _allows(self, address: str) -> bool:
        return self._allowed is None or any(ipaddress.ip_address(address) in network for network in self._allowed)
