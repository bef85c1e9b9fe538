"""`headrace serve` on any machine but 0. It runs that machine's ranks, and answers only probes of its health."""

import logging
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.config.parallel import RankArgs
from headrace.config.server_args import Flags
from headrace.errors import EngineError, StartupError
from headrace.launch.args.resolve import option
from headrace.launch.cluster.node_store import POLL_SECONDS, ExitStatus, LaunchConfig, NodeStore
from headrace.launch.cluster.ranks import Children, node_rank_args, rendezvous_address
from headrace.launch.serve import listen, url_of
from headrace.launch.tls import Tls
from headrace.server.auth import HEALTH_PATHS
from headrace.server.http import Server
from headrace.version import __version__

# These apply to this machine's ranks. The second kind is machine 0's unless it is given here.
OWN = (
    "model_path",
    "tokenizer_path",
    "download_dir",
    "device",
    "base_gpu_id",
    "gpu_id_step",
    "log_level",
    "log_format",
)
OWN_IF_GIVEN = ("speculative_draft_model_path", "mem_fraction_static")
FOR_THIS_PROCESS = ("node_rank", "dist_init_addr", "dist_timeout", "host", "port", *Tls._fields)
SEATING = ("tp_size", "pp_size", "nnodes")  # even their defaults must agree, since they number the ranks
KNOCK_SECONDS = 0.5

logger = logging.getLogger(__name__)


def run_node(flags: Flags, given: Collection[str]) -> None:
    """Returns if machine 0 ends in good order. `given` names the flags on the command line."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or a closed connection prints a C++ stack
    seats = node_rank_args(flags, *rendezvous_address(flags), own_flags(flags))
    with _answering_probes(flags) as ready:
        _await_machine_0(seats[0])
        try:
            board = NodeStore(seats[0])
            check_terms(board.terms(), flags, given)
            board.join(flags.node_rank)
            with closing(Children(seats)) as children:
                ending = _watch(board, children, ready)
        except (StartupError, EngineError):
            raise
        except RuntimeError:
            logger.debug("The store has failed.", exc_info=True)
            raise EngineError(f"Machine 0 has ended, or {flags.dist_init_addr} is out of reach.") from None
    with suppress(RuntimeError):
        board.leave()
    if ending.failure:
        raise EngineError(f"Machine 0 has stopped: {ending.failure}")
    logger.info("Machine 0 has shut down.")


def own_flags(flags: Flags) -> dict[str, Any]:
    names = [*OWN, *(name for name in OWN_IF_GIVEN if getattr(flags, name) is not None)]
    return {name: getattr(flags, name) for name in names}


def check_terms(terms: LaunchConfig, flags: Flags, given: Collection[str]) -> None:
    """Any flag that is not this machine's own is machine 0's. So here it must be the same, or be left out."""
    if terms.version != __version__:
        raise StartupError(f"This machine has Headrace {__version__}, but machine 0 has {terms.version}.")
    here, defaults = LaunchConfig.of(flags).flags, LaunchConfig.of(Flags(model_path="")).flags
    for name, value in here.items():
        is_stated = name in given or name in SEATING or value != defaults[name]
        if is_stated and name not in (*OWN, *OWN_IF_GIVEN, *FOR_THIS_PROCESS) and value != terms.flags.get(name):
            raise StartupError(
                f"{option(name)} is {value} here, but {terms.flags.get(name)} on machine 0. They must agree."
            )


def _await_machine_0(seat: RankArgs) -> None:
    """Even its name may be unknown until it has started."""
    logger.info("Looking for machine 0 at %s:%d.", seat.host, seat.port)
    deadline = time.monotonic() + seat.timeout
    while True:
        try:
            return socket.create_connection((seat.host, seat.port), min(seat.timeout, seat.silence)).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"Machine 0 did not answer at {seat.host}:{seat.port} within {seat.timeout:g} seconds "
                    f"(--dist-timeout): {error.strerror or error}."
                ) from None
        time.sleep(KNOCK_SECONDS)


def _watch(board: NodeStore, children: Children, ready: threading.Event) -> ExitStatus:
    while True:
        # A rank also fails when another machine does, so the board is read afterwards, and is believed first.
        failures = {rank: status for rank, status in children.statuses().items() if status}
        if ending := board.ending():
            return ending
        for rank, status in failures.items():
            raise EngineError(f"Rank {rank} has ended with status {status}.")
        if not ready.is_set() and board.is_ready():
            ready.set()
            logger.info("This machine's ranks are ready. Requests go to machine 0.")
        time.sleep(POLL_SECONDS)


@contextmanager
def _answering_probes(flags: Flags) -> Iterator[threading.Event]:
    """With 503 until the event is set."""
    ready, tls = threading.Event(), Tls.of(flags)

    async def health(request: Request) -> Response:
        return Response(status_code=200 if ready.is_set() else 503)

    server = Server(Starlette(routes=[Route(path, health) for path in HEALTH_PATHS]), 1, tls._asdict())
    with listen(flags.host, flags.port) as listener:
        logger.info("This is machine %d. It answers only %s/health", flags.node_rank, url_of(listener, tls))
        thread = threading.Thread(target=server.run, args=([listener],), name="headrace-health", daemon=True)
        thread.start()
        try:
            yield ready
        finally:
            server.should_exit = True
            thread.join()
