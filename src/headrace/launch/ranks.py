"""Starts the processes of the other ranks, and meets them. None of this imports torch before they are on their way."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import json

from headrace.contract.children import python_module
from headrace.contract.errors import StartupError
from headrace.contract.flags import Flags
from headrace.contract.layout import LOOPBACK, Layout, Seat

if TYPE_CHECKING:
    from headrace.parallel import Crew, Meeting

POLL_SECONDS = 0.05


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
            if seat.host == LOOPBACK:
                environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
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


def node_seats(flags: Flags, host: str, port: int, own_flags: dict[str, Any]) -> list[Seat]:
    """Of this machine."""
    ranks = Layout.of(flags).ranks
    count, meeting = ranks // flags.nnodes, (ranks, host, port, flags.dist_timeout)
    return [Seat(flags.node_rank * count + index, *meeting, index, count, own_flags) for index in range(count)]


def meeting_address(flags: Flags) -> tuple[str, int]:
    if flags.dist_init_addr is None:
        return LOOPBACK, 0
    host, _, port = flags.dist_init_addr.removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise StartupError(f"--dist-init-addr must be HOST:PORT, not {flags.dist_init_addr}.")
    return host.strip("[]"), int(port)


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
    if Layout.of(flags).ranks == 1:
        from headrace.parallel import Crew

        yield Ranks(Seat(), Crew())
        return
    with ExitStack() as stack:
        host, port = meeting_address(flags)
        listener = stack.enter_context(listen(host, port))
        seat, *others = node_seats(flags, host, listener.getsockname()[1], {})
        placement = stack.enter_context(closing(Children(others)))
        yield _meet(stack, seat, listener, placement, fail)


def _meet(
    stack: ExitStack, seat: Seat, listener: socket.socket, placement: Placement, fail: Callable[[str], None]
) -> Ranks:
    from headrace.parallel import Crew, Meeting

    meeting, deadline = Meeting(seat, listener), time.monotonic() + seat.timeout
    while absent := meeting.absent():
        for rank, how in placement.ended().items():
            raise StartupError(f"Rank {rank} ended {how} before the ranks had met.")
        if time.monotonic() > deadline:
            raise StartupError(
                f"These ranks did not come to {seat.host}:{seat.port} within {seat.timeout:g} seconds "
                f"(--dist-timeout): {', '.join(map(str, absent))}."
            )
        time.sleep(POLL_SECONDS)

    def lose(message: str) -> None:
        fail(message)
        crew.close()  # so that the others end too, and no collective waits for them
        meeting.abort()

    world = meeting.gloo("world", range(seat.ranks))
    crew = Crew(world, lose)
    stack.callback(meeting.abort)
    stack.callback(crew.close)
    return Ranks(seat, crew, meeting, world)
