"""What machines tell each other, as opposed to ranks. It is a few keys in the store where the ranks meet."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import msgspec
from msgspec import Struct, msgpack

from headrace.config.parallel import RankArgs
from headrace.config.server_args import SECRETS, Flags
from headrace.errors import StartupError
from headrace.version import __version__

POLL_SECONDS = 0.1
PARTING_SECONDS = 1.0  # the store ends with rank 0, which waits this long for the others to read why


class LaunchConfig(Struct):
    """Machine 0's. The flags are untyped, so that any version can read which version it is."""

    version: str
    flags: dict[str, Any]

    @classmethod
    def of(cls, flags: Flags) -> "LaunchConfig":
        values = msgspec.to_builtins(flags, enc_hook=str)
        return cls(__version__, {name: value for name, value in values.items() if name not in SECRETS})


class ExitStatus(Struct):
    failure: str | None


class NodeStore:
    """It has a connection of its own, since a rank's may be blocked. Once machine 0 is gone, it raises RuntimeError."""

    def __init__(self, seat: RankArgs) -> None:
        from headrace.distributed.mesh import distributed  # which imports torch

        with seat.keeping_alive():
            timeout = timedelta(seconds=seat.timeout)
            store = distributed.TCPStore(seat.host, seat.port, timeout=timeout, wait_for_workers=False)
        self._store = distributed.PrefixStore("machines", store)

    @contextmanager
    def hosting(self, flags: Flags) -> Iterator[Self]:
        """For machine 0."""
        self._store.set("terms", msgpack.encode(LaunchConfig.of(flags)))
        try:
            yield self
        except Exception as error:
            self.end(str(error) or repr(error))
            raise
        finally:
            self.end(None)
            deadline = time.monotonic() + PARTING_SECONDS
            while self._store.add("listening", 0) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 10)

    def end(self, failure: str | None) -> None:
        """The first to say so is believed."""
        self._store.compare_set("ending", "", msgpack.encode(ExitStatus(failure)))

    def terms(self) -> LaunchConfig:
        return msgpack.decode(self._store.get("terms"), type=LaunchConfig)

    def join(self, node_rank: int) -> None:
        if self._store.add(f"joined/{node_rank}", 1) > 1:
            raise StartupError(
                f"A machine with --node-rank {node_rank} has joined already. Give each its own number, or start all of "
                "them again."
            )
        self._store.add("listening", 1)

    def note_ready(self) -> None:
        self._store.set("ready", "")

    def is_ready(self) -> bool:
        return bool(self._store.check(["ready"]))

    def ending(self) -> ExitStatus | None:
        return msgpack.decode(self._store.get("ending"), type=ExitStatus) if self._store.check(["ending"]) else None

    def leave(self) -> None:
        self._store.add("listening", -1)
