"""The store at a prefill server's bootstrap port. It has a queue of notes for that server, and one for each peer."""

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
from headrace.distributed.mesh import distributed
from headrace.distributed.stores import CLOSING_SECONDS, CONNECT_TIMEOUT, POLL_SECONDS, knock
from headrace.errors import RequestError
from headrace.quoting import first_line

IDLE_SECONDS = 1.0  # between polls, once nobody has asked for notes for so long

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class StoreChannel:
    """A `BootstrapChannel`. A store can hang, so only a thread of its own ever touches it."""

    def __init__(self, host: str, port: int, allowed: Sequence[Network] | None, server: Any = None) -> None:
        """With `allowed`, the host must have an address among those. A `server` lives as long as the line."""
        self.connected = False
        self.address = self.own_address = host
        self.port = port
        self.failure: Exception | None = None
        self._allowed = allowed
        self._server = server
        self._mailbox = PREFILL if server is not None else uuid.uuid4().hex
        self._outbox: deque[tuple[str, BootstrapMessage]] = deque()
        self._inbox: deque[tuple[str, BootstrapMessage]] = deque()
        self._asked = time.monotonic()
        self._stirred = threading.Event()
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

    def send(self, mailbox: str, note: BootstrapMessage) -> None:
        self._outbox.append((mailbox, note))
        self._stirred.set()

    def receive(self) -> Iterator[tuple[str, BootstrapMessage]]:
        last, self._asked = self._asked, time.monotonic()
        if self._asked - last > IDLE_SECONDS / 2:
            self._stirred.set()
        while self._inbox:
            yield self._inbox.popleft()

    def close(self) -> None:
        self._closed = True
        self._stirred.set()
        self._thread.join(CLOSING_SECONDS)
        self._server = None

    def _run(self) -> None:
        try:
            store = self._connect()
            self.connected = True
            while not self._closed:
                self._stirred.wait(POLL_SECONDS if time.monotonic() - self._asked < IDLE_SECONDS else IDLE_SECONDS)
                self._stirred.clear()
                self._exchange(store)
            self._exchange(store)  # the last words
        except RequestError as error:
            self.failure = error
        except (RuntimeError, OSError, UnicodeError) as error:
            self.failure = ConnectionError(f"{self.address}:{self.port} is out of reach: {first_line(error)}")

    def _exchange(self, store: Any) -> None:
        while self._outbox:
            mailbox, note = self._outbox.popleft()
            store.queue_push(mailbox, msgpack.encode((self._mailbox, note)))
        while store.check([self._mailbox]):  # `queue_len` would hold the GIL for as long as the store hangs
            try:
                self._inbox.append(
                    msgpack.decode(store.queue_pop(self._mailbox, False), type=tuple[str, BootstrapMessage])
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
                self.address, self.own_address = address, knock(address, self.port)
                break
            except OSError:
                if address == addresses[-1]:
                    raise
        return distributed.TCPStore(self.address, self.port, timeout=CONNECT_TIMEOUT)

    def _allows(self, address: str) -> bool:
        return self._allowed is None or any(ipaddress.ip_address(address) in network for network in self._allowed)
