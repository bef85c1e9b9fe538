"""Spawns the worker processes and sets up the rendezvous. torch is imported only after they have been started."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import json
from msgspec.structs import replace

from headrace.config.parallel import LOOPBACK, ParallelConfig, RankArgs
from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.launch.args.parallel import host_and_port
from headrace.launch.cluster.node_store import NodeStore
from headrace.processes.child import ChildProcess

if TYPE_CHECKING:
    from headrace.distributed import Rendezvous, RpcClient

POLL_SECONDS = 0.05

logger = logging.getLogger(__name__)


class Placement(Protocol):
    """Worker processes, each running `run_worker` for one rank."""

    def ended(self) -> dict[int, str]:
        """How each worker that has exited did so, by rank."""

    def close(self) -> None:
        """Kills the workers."""


class WorkerProcesses:
    """Workers that are children of this process."""

    def __init__(self, worker_args: Sequence[RankArgs]) -> None:
        self._children = {
            rank_args.rank: ChildProcess("headrace.launch.worker_main", json.encode(rank_args).decode())
            for rank_args in worker_args
        }

    def statuses(self) -> dict[int, int]:
        """The exit status of each worker that has exited, by rank."""
        polled = {rank: child.process.poll() for rank, child in self._children.items()}
        return {rank: status for rank, status in polled.items() if status is not None}

    def ended(self) -> dict[int, str]:
        return {rank: f"with status {status}" for rank, status in self.statuses().items()}

    def close(self) -> None:
        for child in self._children.values():
            child.process.kill()  # all before any is awaited, since freeing their memory takes a while
        for child in self._children.values():
            child.close()


class Ranks(NamedTuple):
    rank_args: RankArgs
    rpc: "RpcClient"
    rendezvous: "Rendezvous | None" = None
    world: Any = None  # the Gloo group of all ranks


def node_rank_args(flags: Flags, host: str, port: int, node_local_flags: dict[str, Any]) -> list[RankArgs]:
    first = RankArgs.first(flags, host, port)
    count = first.ranks // flags.nnodes
    rank_args = replace(first, local_ranks=count, own_flags=node_local_flags)
    return [replace(rank_args, rank=flags.node_rank * count + index, local_rank=index) for index in range(count)]


def rendezvous_address(flags: Flags) -> tuple[str, int]:
    return (LOOPBACK, 0) if flags.dist_init_addr is None else host_and_port(flags.dist_init_addr, "--dist-init-addr")


def listen(host: str, port: int, server: str = "rendezvous", flag: str = "--dist-init-addr") -> socket.socket:
    """The socket for a TCPStore, which by itself would listen on every interface."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(f"The {server} cannot listen on {host}:{port}: {reason}. Try another {flag}.") from None


@contextmanager
def start_ranks(flags: Flags, fail: Callable[[str], None]) -> Iterator[Ranks]:
    """For rank 0. `fail` is called, on another thread, when any other rank ends."""
    if flags.node_rank:
        raise StartupError(
            f"Only node 0 takes requests. On this one, run `headrace serve` with --node-rank {flags.node_rank}."
        )
    if ParallelConfig.of(flags).ranks == 1:
        from headrace.distributed import RpcClient

        yield Ranks(RankArgs(), RpcClient())
        return
    with ExitStack() as stack:
        rank_args, listener, placement = (_launch_on_ray if flags.ray_address else _launch_locally)(stack, flags)
        from headrace.distributed import Rendezvous, RpcClient

        rendezvous = Rendezvous(rank_args, listener)
        node_store = stack.enter_context(NodeStore(rank_args).hosting(flags)) if flags.nnodes > 1 else None
        _wait_for_ranks(rank_args, rendezvous, placement)

        def on_rank_failure(message: str) -> None:
            if node_store:
                node_store.set_exit_status(message)
            fail(message)
            rpc.close()  # so that the others end too, and no collective waits for them
            rendezvous.abort()

        world = rendezvous.gloo("world", range(rank_args.ranks))
        rpc = RpcClient(world, on_rank_failure)
        stack.callback(rendezvous.abort)
        stack.callback(rpc.close)
        yield Ranks(rank_args, rpc, rendezvous, world)


def _launch_locally(stack: ExitStack, flags: Flags) -> tuple[RankArgs, socket.socket, Placement]:
    host, port = rendezvous_address(flags)
    listener = stack.enter_context(listen(host, port))
    if flags.nnodes > 1:
        logger.info("Waiting for the other nodes at %s, port %d.", *listener.getsockname()[:2])
    rank_args, *others = node_rank_args(flags, host, listener.getsockname()[1], {})
    return rank_args, listener, stack.enter_context(closing(WorkerProcesses(others)))


def _launch_on_ray(stack: ExitStack, flags: Flags) -> tuple[RankArgs, socket.socket, Placement]:
    from headrace.launch.cluster.ray_placement import RayPlacement

    placement = stack.enter_context(closing(RayPlacement(flags)))
    listener = stack.enter_context(listen(placement.reserve(), 0))
    return placement.start(listener.getsockname()[1]), listener, placement


def _wait_for_ranks(rank_args: RankArgs, rendezvous: "Rendezvous", placement: Placement) -> None:
    deadline = time.monotonic() + rank_args.timeout
    while missing := rendezvous.missing_ranks():
        for rank, how in placement.ended().items():
            raise StartupError(f"Rank {rank} ended {how} before the rendezvous.")
        if time.monotonic() > deadline:
            raise StartupError(
                f"These ranks did not connect to {rank_args.host}:{rank_args.port} within "
                f"{rank_args.timeout:g} seconds (--dist-timeout): {', '.join(map(str, missing))}."
            )
        time.sleep(POLL_SECONDS)
