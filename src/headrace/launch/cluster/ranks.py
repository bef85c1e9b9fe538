"""Starts the processes of the other ranks, and meets them. None of this imports torch before they are on their way."""

import logging
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import json
from msgspec.structs import replace

from headrace.config.parallel import LOOPBACK, ParallelConfig, RankArgs
from headrace.config.server_args import Flags
from headrace.contract.child_process import python_module
from headrace.errors import StartupError
from headrace.launch.args.parallel import host_and_port
from headrace.launch.cluster.node_store import NodeStore

if TYPE_CHECKING:
    from headrace.distributed import Rendezvous, RpcClient

POLL_SECONDS = 0.05

logger = logging.getLogger(__name__)


class Placement(Protocol):
    """Processes that run `follow`, for some seats."""

    def ended(self) -> dict[int, str]:
        """By rank, how those that have ended did so."""

    def close(self) -> None:
        """Ends them."""


class Children:
    """Each ends when its standard input closes, so it cannot outlive this process."""

    def __init__(self, seats: Sequence[RankArgs]) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        for seat in seats:
            command, environment = python_module("headrace.launch.worker_main", json.encode(seat).decode())
            # In a session of its own, it does not hear the terminal's Ctrl-C.
            child = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)
            self._children[seat.rank] = child

    def statuses(self) -> dict[int, int]:
        """By rank, of those that have ended."""
        return {rank: child.returncode for rank, child in self._children.items() if child.poll() is not None}

    def ended(self) -> dict[int, str]:
        return {rank: f"with status {status}" for rank, status in self.statuses().items()}

    def close(self) -> None:
        for child in self._children.values():
            child.kill()  # it has nothing to save
        for child in self._children.values():
            child.communicate()


class Ranks(NamedTuple):
    seat: RankArgs
    rpc: "RpcClient"
    meeting: "Rendezvous | None" = None
    world: Any = None  # the Gloo group of all


def node_rank_args(flags: Flags, host: str, port: int, own_flags: dict[str, Any]) -> list[RankArgs]:
    first = RankArgs.first(flags, host, port)
    count = first.ranks // flags.nnodes
    seat = replace(first, local_ranks=count, own_flags=own_flags)
    return [replace(seat, rank=flags.node_rank * count + index, local_rank=index) for index in range(count)]


def rendezvous_address(flags: Flags) -> tuple[str, int]:
    return (LOOPBACK, 0) if flags.dist_init_addr is None else host_and_port(flags.dist_init_addr, "--dist-init-addr")


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(f"The ranks cannot meet at {host}:{port}: {reason}. Try another --dist-init-addr.") from None


@contextmanager
def gather_ranks(flags: Flags, fail: Callable[[str], None]) -> Iterator[Ranks]:
    """For rank 0. `fail` is called, on another thread, when any other rank ends."""
    if flags.node_rank:
        raise StartupError(
            f"Only machine 0 takes requests. On this one, run `headrace serve` with --node-rank {flags.node_rank}."
        )
    if ParallelConfig.of(flags).ranks == 1:
        from headrace.distributed import RpcClient

        yield Ranks(RankArgs(), RpcClient())
        return
    with ExitStack() as stack:
        seat, listener, placement = (_place_by_ray if flags.ray_address else _place_here)(stack, flags)
        from headrace.distributed import Rendezvous, RpcClient

        meeting = Rendezvous(seat, listener)
        board = stack.enter_context(NodeStore(seat).hosting(flags)) if flags.nnodes > 1 else None
        _await_ranks(seat, meeting, placement)

        def lose(message: str) -> None:
            if board:
                board.end(message)
            fail(message)
            rpc.close()  # so that the others end too, and no collective waits for them
            meeting.abort()

        world = meeting.gloo("world", range(seat.ranks))
        rpc = RpcClient(world, lose)
        stack.callback(meeting.abort)
        stack.callback(rpc.close)
        yield Ranks(seat, rpc, meeting, world)


def _place_here(stack: ExitStack, flags: Flags) -> tuple[RankArgs, socket.socket, Placement]:
    host, port = rendezvous_address(flags)
    listener = stack.enter_context(listen(host, port))
    if flags.nnodes > 1:
        logger.info("Waiting for the other machines at %s, port %d.", *listener.getsockname()[:2])
    seat, *others = node_rank_args(flags, host, listener.getsockname()[1], {})
    return seat, listener, stack.enter_context(closing(Children(others)))


def _place_by_ray(stack: ExitStack, flags: Flags) -> tuple[RankArgs, socket.socket, Placement]:
    from headrace.launch.cluster.ray_placement import RayPlacement

    placement = stack.enter_context(closing(RayPlacement(flags)))
    listener = stack.enter_context(listen(placement.reserve(), 0))
    return placement.start(listener.getsockname()[1]), listener, placement


def _await_ranks(seat: RankArgs, meeting: "Rendezvous", placement: Placement) -> None:
    deadline = time.monotonic() + seat.timeout
    while absent := meeting.absent():
        for rank, how in placement.ended().items():
            raise StartupError(f"Rank {rank} ended {how} before the ranks had met.")
        if time.monotonic() > deadline:
            raise StartupError(
                f"These ranks did not come to {seat.host}:{seat.port} within {seat.timeout:g} seconds "
                f"(--dist-timeout): {', '.join(map(str, absent))}."
            )
        time.sleep(POLL_SECONDS)
