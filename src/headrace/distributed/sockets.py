"""What torch's TCP connections between nodes need: the address to bind to, and keepalive."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from headrace.config.parallel import LOOPBACK, RankArgs


def own_address(host: str, port: int) -> str:
    """This node's address on the route to `host`. No packet is sent to find it."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


@contextmanager
def keeping_alive(rank_args: RankArgs) -> Iterator[None]:
    """Enables TCP keepalive on connections to other nodes opened within it, so they break after `silence` seconds.

    The kernel sends and answers the probes, so a busy rank is not mistaken for a dead one. torch has no option
    for this, so its sockets are found among those of the process.
    """
    if rank_args.host == LOOPBACK or sys.platform != "linux":
        yield
        return
    before = _remote_connections()
    yield
    for descriptor, family, *_ in _remote_connections() - before:
        with suppress(OSError), socket.fromfd(descriptor, family, socket.SOCK_STREAM) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, rank_args.silence // 2)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * rank_args.silence)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _remote_connections() -> set[tuple[int, int, Any, Any]]:
    connections = psutil.Process().net_connections("tcp")
    ends = [(each.fd, each.family, each.laddr, each.raddr) for each in connections]
    return {(fd, family, own, other) for fd, family, own, other in ends if own and other and own.ip != other.ip}
