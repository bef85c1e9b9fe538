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

from headrace.contract.children import python_module
from headrace.contract.errors import StartupError
from headrace.contract.flags import Flags
from headrace.contract.layout import LOOPBACK, Layout, Seat
from headrace.launch.board import Board
from headrace.launch.layout import host_and_port

if TYPE_CHECKING:
    from headrace.parallel import Crew, Meeting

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

    def __init__(self, seats: Sequence[Seat]) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        for seat in seats:
            command, environment = python_module("headrace.launch.follower", json.encode(seat).decode())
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
    seat: Seat
    crew: "Crew"
    meeting: "Meeting | None" = None
    world: Any = None  # the Gloo group of all


def machine_seats(flags: Flags, host: str, port: int, own_flags: dict[str, Any]) -> list[Seat]:
    first = Seat.first(flags, host, port)
    count = first.ranks // flags.nnodes
    seat = replace(first, local_ranks=count, own_flags=own_flags)
    return [replace(seat, rank=flags.node_rank * count + index, local_rank=index) for index in range(count)]


def meeting_address(flags: Flags) -> tuple[str, int]:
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
    if Layout.of(flags).ranks == 1:
        from headrace.parallel import Crew

        yield Ranks(Seat(), Crew())
        return
    with ExitStack() as stack:
        seat, listener, placement = (_place_by_ray if flags.ray_address else _place_here)(stack, flags)
        from headrace.parallel import Crew, Meeting

        meeting = Meeting(seat, listener)
        board = stack.enter_context(Board(seat).hosting(flags)) if flags.nnodes > 1 else None
        _await_ranks(seat, meeting, placement)

        def lose(message: str) -> None:
            if board:
                board.end(message)
            fail(message)
            crew.close()  # so that the others end too, and no collective waits for them
            meeting.abort()

        world = meeting.gloo("world", range(seat.ranks))
        crew = Crew(world, lose)
        stack.callback(meeting.abort)
        stack.callback(crew.close)
        yield Ranks(seat, crew, meeting, world)


def _place_here(stack: ExitStack, flags: Flags) -> tuple[Seat, socket.socket, Placement]:
    host, port = meeting_address(flags)
    listener = stack.enter_context(listen(host, port))
    if flags.nnodes > 1:
        logger.info("Waiting for the other machines at %s, port %d.", *listener.getsockname()[:2])
    seat, *others = machine_seats(flags, host, listener.getsockname()[1], {})
    return seat, listener, stack.enter_context(closing(Children(others)))


def _place_by_ray(stack: ExitStack, flags: Flags) -> tuple[Seat, socket.socket, Placement]:
    from headrace.launch.ray_placement import RayPlacement

    placement = stack.enter_context(closing(RayPlacement(flags)))
    listener = stack.enter_context(listen(placement.reserve(), 0))
    return placement.start(listener.getsockname()[1]), listener, placement


def _await_ranks(seat: Seat, meeting: "Meeting", placement: Placement) -> None:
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
