"""Multi-node serving: `headrace serve` with --node-rank above 0 runs its node's workers and a health endpoint."""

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

from headrace.config.options import option
from headrace.config.parallel import RankArgs
from headrace.config.server_args import Flags
from headrace.errors import EngineError, StartupError
from headrace.launch.cluster.node_store import POLL_SECONDS, ClusterConfig, ExitStatus, NodeStore
from headrace.launch.cluster.ranks import WorkerProcesses, node_rank_args, rendezvous_address
from headrace.launch.serve import listen, url_of
from headrace.launch.tls import Tls
from headrace.server.auth import HEALTH_PATHS
from headrace.server.http import Server
from headrace.version import __version__

# These apply to this node's ranks. The second kind is node 0's unless it is given here.
NODE_LOCAL = (
    "model_path",
    "tokenizer_path",
    "download_dir",
    "device",
    "base_gpu_id",
    "gpu_id_step",
    "log_level",
    "log_format",
)
NODE_LOCAL_IF_GIVEN = ("speculative_draft_model_path", "mem_fraction_static")
PROCESS_LOCAL = ("node_rank", "dist_init_addr", "dist_timeout", "host", "port", *Tls._fields)
TOPOLOGY = ("tp_size", "pp_size", "nnodes")  # even their defaults must agree, since they number the ranks
CONNECT_RETRY_SECONDS = 0.5

logger = logging.getLogger(__name__)


def run_node(flags: Flags, given: Collection[str]) -> None:
    """Returns if node 0 shuts down cleanly. `given` names the flags on the command line."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or a closed connection prints a C++ stack
    local_ranks = node_rank_args(flags, *rendezvous_address(flags), node_local_flags(flags))
    with _health_server(flags) as ready:
        _wait_for_node_0(local_ranks[0])
        try:
            store = NodeStore(local_ranks[0])
            check_launch_config(store.launch_config(), flags, given)
            store.join(flags.node_rank)
            with closing(WorkerProcesses(local_ranks)) as workers:
                exit_status = _watch(store, workers, ready)
        except (StartupError, EngineError):
            raise
        except RuntimeError:
            logger.debug("The store has failed.", exc_info=True)
            raise EngineError(f"Node 0 has ended, or {flags.dist_init_addr} is out of reach.") from None
    with suppress(RuntimeError):
        store.leave()
    if exit_status.failure:
        raise EngineError(f"Node 0 has stopped: {exit_status.failure}")
    logger.info("Node 0 has shut down.")


def node_local_flags(flags: Flags) -> dict[str, Any]:
    names = [*NODE_LOCAL, *(name for name in NODE_LOCAL_IF_GIVEN if getattr(flags, name) is not None)]
    return {name: getattr(flags, name) for name in names}


def check_launch_config(launch_config: ClusterConfig, flags: Flags, given: Collection[str]) -> None:
    """Flags that are not node-local come from node 0, so here they must be equal or left out."""
    if launch_config.version != __version__:
        raise StartupError(f"This node has Headrace {__version__}, but node 0 has {launch_config.version}.")
    here, defaults = ClusterConfig.of(flags).flags, ClusterConfig.of(Flags(model_path="")).flags
    for name, value in here.items():
        is_stated = name in given or name in TOPOLOGY or value != defaults[name]
        if (
            is_stated
            and name not in (*NODE_LOCAL, *NODE_LOCAL_IF_GIVEN, *PROCESS_LOCAL)
            and value != launch_config.flags.get(name)
        ):
            raise StartupError(
                f"{option(name)} is {value} here, but {launch_config.flags.get(name)} on node 0. They must agree."
            )


def _wait_for_node_0(rank_args: RankArgs) -> None:
    """Retries on any error, since even its host name may not resolve until it has started."""
    logger.info("Looking for node 0 at %s:%d.", rank_args.host, rank_args.port)
    deadline = time.monotonic() + rank_args.timeout
    while True:
        try:
            return socket.create_connection(
                (rank_args.host, rank_args.port), min(rank_args.timeout, rank_args.silence)
            ).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"Node 0 did not answer at {rank_args.host}:{rank_args.port} within {rank_args.timeout:g} seconds "
                    f"(--dist-timeout): {error.strerror or error}."
                ) from None
        time.sleep(CONNECT_RETRY_SECONDS)


def _watch(store: NodeStore, workers: WorkerProcesses, ready: threading.Event) -> ExitStatus:
    while True:
        # A rank also fails when another node does, so the store is read afterwards, and takes precedence.
        failures = {rank: status for rank, status in workers.statuses().items() if status}
        if exit_status := store.exit_status():
            return exit_status
        for rank, status in failures.items():
            raise EngineError(f"Rank {rank} has ended with status {status}.")
        if not ready.is_set() and store.is_ready():
            ready.set()
            logger.info("This node's ranks are ready. Requests go to node 0.")
        time.sleep(POLL_SECONDS)


@contextmanager
def _health_server(flags: Flags) -> Iterator[threading.Event]:
    """Serves the health routes, which return 503 until the yielded event is set."""
    ready, tls = threading.Event(), Tls.of(flags)

    async def health(request: Request) -> Response:
        return Response(status_code=200 if ready.is_set() else 503)

    server = Server(Starlette(routes=[Route(path, health) for path in HEALTH_PATHS]), 1, tls._asdict())
    with listen(flags.host, flags.port) as listener:
        logger.info("This is node %d. It answers only %s/health", flags.node_rank, url_of(listener, tls))
        thread = threading.Thread(target=server.run, args=([listener],), name="headrace-health", daemon=True)
        thread.start()
        try:
            yield ready
        finally:
            server.should_exit = True
            thread.join()
