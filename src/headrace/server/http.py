"""The uvicorn server under both `serve` and `route`: connection limits, timeouts and graceful shutdown."""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.errors import RequestError
from headrace.server.auth import HEALTH_PATHS
from headrace.server.connection import Connection
from headrace.server.errors import error_response

MAX_OPEN_FILES = 1 << 17
SPARE_FILES = 512  # for all but clients, or a quarter of the limit if that is less
IDLE_SECONDS = 75  # longer than clients and proxies reuse a connection, or a request could meet it as it closes
UNREAD_SECONDS = 600
SHORT_SECONDS = 5  # in place of both, when the server is short of connections or memory, or is shutting down
MAX_UNSENT_BYTES = 256 << 20
ACCEPTS_AT_ONCE = 16  # so that running streams flow on through a burst
SWEEP_SECONDS = 1.0
DRAIN_POLL_SECONDS = 0.01
WARNING_SECONDS = 10.0  # between lines on a lasting shortage
FULL = "The server has too many connections. Try again."

logger = logging.getLogger(__name__)


def raise_file_limit() -> int:
    """As far as the hard limit lets it. The usual soft one, 1,024, is less than a batch of clients."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], MAX_OPEN_FILES)


class Server(uvicorn.Server):
    """It accepts connections itself, since uvloop would close in silence those for which it has no file.

    On SIGTERM or Ctrl-C it lets running requests finish, for `grace_seconds`. A second Ctrl-C ends them.
    """

    def __init__(
        self, app: ASGIApp, grace_seconds: float, tls: Mapping[str, Any] | None = None, files_per_client: int = 1
    ) -> None:
        config = uvicorn.Config(
            self._run_app, interface="asgi3", http=Connection, ws="none", lifespan="off", log_config=None,
            log_level="warning", access_log=False, timeout_keep_alive=IDLE_SECONDS, **(tls or {}),
        )  # fmt: skip
        super().__init__(config)
        self._app = app
        self._grace_seconds = grace_seconds
        self._file_limit = raise_file_limit()
        spare = min(SPARE_FILES, self._file_limit // 4)
        self.capacity = (self._file_limit - spare) // files_per_client
        self._surplus = spare // 2  # so many more are accepted to be told 503. The rest wait in the kernel's queue
        self._listeners: list[socket.socket] = []
        self._open: set[Connection] = set()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._paused = True
        self._draining_since: float | None = None
        self._next_warning = 0.0
        self._cancelling = False

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._listeners = list(sockets or ())
        sweeping = asyncio.create_task(self._sweep())
        try:
            await super().serve([])
        finally:
            sweeping.cancel()
            self._stop_listening()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._resume_accepting()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stop_listening()
        self._draining_since = time.monotonic()
        connections, requests = self.server_state.connections, self.server_state.tasks
        if requests:
            logger.info("Finishing %d requests. Press Ctrl-C to end them now.", len(requests))
        for connection in list(connections):
            connection.shutdown()
        deadline = self._draining_since + self._grace_seconds
        while (connections or requests) and not self.force_exit and time.monotonic() < deadline:
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        if requests:
            logger.warning("Ending %d requests that have not finished.", len(requests))
            self.end_requests()
            await asyncio.wait(requests, timeout=1)  # they have only their error left to send
        for connection in list(connections):
            connection.transport.abort()
        if connections or requests:
            await asyncio.sleep(0.05)  # for the requests to hear of that
        self._cancelling = True
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)

    def end_requests(self) -> None:
        """A subclass can tell the clients why, before their connections are closed."""

    async def _run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            if not self._cancelling:  # or else uvicorn would log a traceback
                raise

    async def _turn_away(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Health is still answered, or a load balancer would take a busy server for a dead one."""

        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        if scope["path"] in HEALTH_PATHS:
            await self._run_app(scope, receive, send_and_close)
            return
        with suppress(ClientDisconnect):
            async for _ in Request(scope, receive).stream():  # closing with bytes unread would lose the reply
                pass
            await error_response(scope["path"], RequestError(FULL, 503))(scope, receive, send_and_close)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(ACCEPTS_AT_ONCE):
            if len(self._open) >= self.capacity + self._surplus:
                self._pause_accepting()
                return
            try:
                client = listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._warn(f"New connections must wait: {error.strerror}.")
                self._pause_accepting()
                return
            connection = Connection(
                client, self._forget, config=self.config, server_state=self.server_state, app_state={}
            )
            if len(self._open) >= self.capacity:
                connection.app = self._turn_away
                self._warn(f"There are {self.capacity} connections, and further ones get 503.")
            self._open.add(connection)
            self._handshakes.add(handshake := asyncio.create_task(self._connect(connection, client)))
            handshake.add_done_callback(self._handshakes.discard)

    async def _connect(self, connection: Connection, client: socket.socket) -> None:
        tls: dict[str, Any] = {"ssl": self.config.ssl, "ssl_handshake_timeout": 2 * SHORT_SECONDS}
        try:
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: connection, client, **(tls if self.config.ssl else {}))
        except OSError:  # the client has left, or does not speak TLS
            client.close()
            self._forget(connection)

    def _forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._resume_accepting()

    def _resume_accepting(self) -> None:
        if self._paused and self.started:
            self._paused = False
            for listener in self._listeners:
                listener.setblocking(False)
                asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _pause_accepting(self) -> None:
        self._paused = True
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener.fileno())

    def _stop_listening(self) -> None:
        self._pause_accepting()
        while self._listeners:
            self._listeners.pop().close()
        for handshake in self._handshakes:
            handshake.cancel()

    async def _sweep(self) -> None:
        """Closes the connections whose clients have kept the server waiting."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._resume_accepting()
            now = time.monotonic()
            connections = [each for each in self._open if each in self.server_state.connections]
            # At a shutdown, even a client that has long been silent gets its time to begin to read.
            is_leaving = self._draining_since is not None and now > self._draining_since + SHORT_SECONDS
            is_short = is_leaving or len(self._open) >= self.capacity
            holds_much = sum(each.unsent_bytes for each in connections) > MAX_UNSENT_BYTES
            sending_cutoff = now - (SHORT_SECONDS if is_short else IDLE_SECONDS)
            reading_cutoff = now - (SHORT_SECONDS if is_short or holds_much else UNREAD_SECONDS)
            for connection in connections:
                connection.expire(sending_cutoff, reading_cutoff, is_short)

    def _warn(self, shortage: str) -> None:
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + WARNING_SECONDS
            logger.warning("%s This process may open %d files: see `ulimit -Hn`.", shortage, self._file_limit)
