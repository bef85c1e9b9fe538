"""Multi-node coordination: node 0's launch config, readiness and exit status, as keys in the rendezvous TCPStore."""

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
SHUTDOWN_SECONDS = 1.0  # the store ends with rank 0, which waits this long for the others to read why


class ClusterConfig(Struct):
    """Node 0's version and flags. The flags are untyped, so that any version can decode this and compare."""

    version: str
    flags: dict[str, Any]

    @classmethod
    def of(cls, flags: Flags) -> "ClusterConfig":
        values = msgspec.to_builtins(flags, enc_hook=str)
        return cls(__version__, {name: value for name, value in values.items() if name not in SECRETS})


class ExitStatus(Struct):
    failure: str | None


class NodeStore:
    """Has its own connection, since a rank's may be blocked. Once node 0 is gone, calls raise RuntimeError."""

    def __init__(self, rank_args: RankArgs) -> None:
        from headrace.distributed.process_groups import distributed  # these import torch
        from headrace.distributed.sockets import keeping_alive

        with keeping_alive(rank_args):
            timeout = timedelta(seconds=rank_args.timeout)
            store = distributed.TCPStore(rank_args.host, rank_args.port, timeout=timeout, wait_for_workers=False)
        self._store = distributed.PrefixStore("nodes", store)

    @contextmanager
    def hosting(self, flags: Flags) -> Iterator[Self]:
        """On node 0: publishes the launch config, and on exit the exit status."""
        self._store.set("launch_config", msgpack.encode(ClusterConfig.of(flags)))
        try:
            yield self
        except Exception as error:
            self.set_exit_status(str(error) or repr(error))
            raise
        finally:
            self.set_exit_status(None)
            deadline = time.monotonic() + SHUTDOWN_SECONDS
            while self._store.add("listening", 0) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 10)

    def set_exit_status(self, failure: str | None) -> None:
        """The first status to be set wins."""
        self._store.compare_set("exit_status", "", msgpack.encode(ExitStatus(failure)))

    def launch_config(self) -> ClusterConfig:
        return msgpack.decode(self._store.get("launch_config"), type=ClusterConfig)

    def join(self, node_rank: int) -> None:
        if self._store.add(f"joined/{node_rank}", 1) > 1:
            raise StartupError(
                f"A node with --node-rank {node_rank} has joined already. Give each its own number, or start all of "
                "them again."
            )
        self._store.add("listening", 1)

    def set_ready(self) -> None:
        self._store.set("ready", "")

    def is_ready(self) -> bool:
        return bool(self._store.check(["ready"]))

    def exit_status(self) -> ExitStatus | None:
        return (
            msgpack.decode(self._store.get("exit_status"), type=ExitStatus)
            if self._store.check(["exit_status"])
            else None
        )

    def leave(self) -> None:
        self._store.add("listening", -1)
