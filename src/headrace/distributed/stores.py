"""Clients of another process's TCPStore. Any call may hang, so none is made on the engine loop's thread."""

import math
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from headrace.distributed.process_groups import distributed

POLL_SECONDS = 0.002
PROBE_SECONDS = 5.0
CLOSING_SECONDS = 1.0
CONNECT_TIMEOUT = timedelta(seconds=20)  # torch looks up the name of the address, and a resolver can be slow


def probe_port(host: str, port: int) -> str:
    """Fails at once at a closed port, which a store would keep trying. Returns this end's address."""
    with socket.create_connection((host, port), PROBE_SECONDS) as probe:
        return str(probe.getsockname()[0])


class SharedStore:
    """One connection for all of a rank's transfers with a server, made anew if that has been restarted."""

    def __init__(self, host: str, port: int) -> None:
        self._address = (host, port)
        self._lock = threading.Lock()
        self._store: Any = None

    def connection(self) -> Any:
        with self._lock:
            if self._store is not None:
                with suppress(RuntimeError):
                    self._store.num_keys()
                    return self._store
            self._store = None
            probe_port(*self._address)
            self._store = distributed.TCPStore(*self._address, timeout=CONNECT_TIMEOUT)
            return self._store


class PollingStore(distributed.Store):  # type: ignore[misc]
    """A store whose waits poll, so that they can be cancelled and do not block a shared connection."""

    def __init__(self, store: Any, cancelled: threading.Event, most_seconds: float = math.inf) -> None:
        super().__init__()
        self._store = store
        self._cancelled = cancelled
        self._max_seconds = most_seconds

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._store.get(key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + self._max_seconds
        while not self._store.check(keys):
            if self._cancelled.wait(POLL_SECONDS) or time.monotonic() > deadline:
                raise TimeoutError("the other ranks did not come in time")


class RendezvousStore(PollingStore):
    """Where the two ranks of a KV transfer exchange their Gloo addresses."""

    def __init__(self, store: Any, name: str, cancelled: threading.Event) -> None:
        super().__init__(distributed.PrefixStore(name, store), cancelled)
        self._keys: list[str] = []

    def set(self, key: str, value: bytes) -> None:
        self._keys.append(key)
        super().set(key, value)

    def clear(self) -> None:
        """Deletes the keys that this rank has set."""
        with suppress(RuntimeError):  # the server has gone
            for key in self._keys:
                self._store.delete_key(key)
