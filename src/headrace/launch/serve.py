"""`headrace serve`: the API server runs in this process, and each engine core in a child."""

import asyncio
import gc
import logging
import socket
from collections.abc import Coroutine, Sequence
from ipaddress import ip_address
from typing import Any

import uvloop

from headrace.config.server_args import Flags
from headrace.errors import EngineError, StartupError
from headrace.frontend import AsyncEngine
from headrace.launch.process_client import EngineProcess
from headrace.launch.replicas import connect
from headrace.launch.tls import Tls
from headrace.launch.tokenizer_bundle import open_tokenizer_bundle
from headrace.server import create_app
from headrace.server.http import Server

BACKLOG = 4096
NO_TLS = Tls()
SHUTTING_DOWN = "The server is shutting down."
LINGER_SECONDS = 2.0  # after the engine dies, so that clients and health checks learn why

logger = logging.getLogger(__name__)


def serve(flags: Flags, processes: Sequence[EngineProcess]) -> None:
    tls = Tls.of(flags)
    with listen(flags.host, flags.port) as listener:  # first, so that a busy port is not found after a long load
        if not (flags.api_key or ip_address(listener.getsockname()[0]).is_loopback):
            logger.warning("Anyone who can reach %s can use this server. Set --api-key.", url_of(listener, tls))
        async_engine, replicas = connect(flags, open_tokenizer_bundle(flags, trusted=False), processes)
        engines = [process.run(*replica) for process, replica in zip(processes, replicas, strict=True)]
        uvloop.run(_run(async_engine, engines, listener, tls))


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port or --host.") from None


def url_of(listener: socket.socket, tls: Tls = NO_TLS) -> str:
    host, port = listener.getsockname()[:2]
    return f"{tls.scheme}://[{host}]:{port}" if ":" in host else f"{tls.scheme}://{host}:{port}"


class HttpServer(Server):
    """At a shutdown, requests that are paused fail at once, and those that outlast it are told why."""

    def __init__(self, async_engine: AsyncEngine, tls: Tls = NO_TLS) -> None:
        super().__init__(create_app(async_engine), async_engine.flags.watchdog_timeout, tls._asdict())
        self._async_engine = async_engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._async_engine.drain(SHUTTING_DOWN)
        await super().shutdown(sockets)

    def end_requests(self) -> None:
        self._async_engine.fail(SHUTTING_DOWN)


async def _run(
    async_engine: AsyncEngine, engines: Sequence[Coroutine[Any, Any, None]], listener: socket.socket, tls: Tls
) -> None:
    server = HttpServer(async_engine, tls)
    engine_tasks = list(map(asyncio.create_task, engines))
    supervisor = asyncio.create_task(_supervise(async_engine, url_of(listener, tls)))
    supervisor.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        for task in engine_tasks:
            task.cancel()
    if supervisor.done():
        supervisor.result()


async def _supervise(async_engine: AsyncEngine, url: str) -> None:
    await async_engine.started()
    gc.freeze()
    logger.info("Serving %s at %s", async_engine.model_name, url)
    logger.info("The server is fired up and ready to roll!")  # scripts written for SGLang wait for these words
    await async_engine.failed.wait()
    await asyncio.sleep(LINGER_SECONDS)
    raise EngineError(async_engine.failure)
