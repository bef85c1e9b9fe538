"""The router's worker pool: each server's health checks, load and connections."""

import asyncio
import errno
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import msgspec
from aiohttp import (
    ClientError,
    ClientResponse,
    ClientSession,
    ClientSSLError,
    ClientTimeout,
    DummyCookieJar,
    TCPConnector,
)
from starlette.datastructures import Headers
from starlette.responses import Response
from yarl import URL

from headrace.errors import RequestError
from headrace.router.options import RouterOptions
from headrace.router.policy import Balance, CacheAware, RoundRobin
from headrace.router.request import HOP_BY_HOP_HEADERS, ProxyRequest
from headrace.server.sglang.fingerprint import Fingerprint

KEEPALIVE_SECONDS = 2.0  # less than uvicorn's usual 5, so that no request meets a connection as it is being closed
KEYED_PATH = "/v1/models"  # a cheap route that needs the key, if there is one

logger = logging.getLogger(__name__)


class WorkerLost(RequestError):
    def __init__(self, url: str | None, cause: str) -> None:
        super().__init__(f"The worker {url} has failed: {cause}." if url else f"A worker has failed: {cause}.", 503)


def open_session(options: RouterOptions) -> ClientSession:
    """Only connecting has a time limit, since a reply may take hours."""
    return ClientSession(
        connector=TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
        timeout=ClientTimeout(sock_connect=options.health_check_timeout_secs),
        cookie_jar=DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
        auto_decompress=False,
    )


def headers_of(response: ClientResponse) -> Headers:
    pairs = ((name.lower(), value) for name, value in response.raw_headers)
    return Headers(raw=[(name, value) for name, value in pairs if name.decode("latin-1") not in HOP_BY_HOP_HEADERS])


class RemoteWorker:
    def __init__(self, url: str, role: str, session: ClientSession) -> None:
        self.url = url
        self.role = role
        self.healthy = False
        self.is_behind = False  # it answers, but lacks what the others were given
        self.needs_key: bool | None = None  # unknown until it has been up
        self.load = 0  # prompts that it has from this router
        self.requests = 0  # these two count since the router's start
        self.failures = 0
        self.last_heard = 0.0  # when a reply last brought any bytes
        self.bootstrap_port: int | None = None  # as it has told since it last came up
        self._fault: str | None = None  # the last that was logged
        self._session = session
        self._in_flight: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def open(self, request: ProxyRequest) -> AsyncIterator[ClientResponse]:
        """Leaving the block early closes the connection, and the worker then aborts the request."""
        url = URL(self.url + request.target, encoded=True)
        try:
            async with asyncio.timeout(None) as deadline:
                self._in_flight.add(deadline)
                try:
                    async with self._session.request(
                        request.method, url, headers=request.headers, data=request.body or None, allow_redirects=False
                    ) as response:
                        yield response
                finally:
                    self._in_flight.remove(deadline)
        except (ClientError, TimeoutError) as error:
            if _is_out_of_files(error):
                raise WorkerLost(None, "the router has too many open files to reach it") from error
            cause = "it does not answer" if isinstance(error, TimeoutError) else "the connection to it is lost"
            self.failures += 1
            self._mark_down(cause)
            raise WorkerLost(None if request.is_public else self.url, cause) from error

    async def read(self, response: ClientResponse) -> Response:
        body = await response.read()
        self.last_heard = time.monotonic()
        reply = Response(body, response.status, headers_of(response))
        if "location" in reply.headers:  # it has the worker's address, and the client must come back to the router
            reply.headers["location"] = "/" + URL(reply.headers["location"], encoded=True).raw_path_qs.lstrip("/")
        return reply

    async def ask(self, request: ProxyRequest) -> Response:
        async with self.open(request) as response:
            return await self.read(response)

    async def info(self, request: ProxyRequest) -> dict[str, Any]:
        """Its /server_info, or nothing if this client's key does not open that."""
        with suppress(WorkerLost, msgspec.DecodeError):
            if (reply := await self.ask(request.get("/server_info"))).status_code == 200:
                return msgspec.json.decode(reply.body, type=dict[str, Any])
        return {}

    async def fingerprint(self, request: ProxyRequest) -> Fingerprint | None:
        """None if it has no such route, or refuses the key."""
        reply = await self.ask(request)
        if reply.status_code >= 500:
            raise WorkerLost(self.url, f"its {request.path} gives {reply.status_code}")
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(reply.body, type=Fingerprint)
        return None

    async def watch(self, options: RouterOptions, lag_of: Callable[["RemoteWorker"], Awaitable[str | None]]) -> None:
        """One failed check stops new requests. Only silence ends those under way, since a worker may be draining."""
        silences = 0
        while True:
            began, silent = time.monotonic(), False
            try:
                async with asyncio.timeout(options.health_check_timeout_secs):
                    fault = await self._check()
                    lag = None if fault or self.healthy else await lag_of(self)
                if cause := fault or lag:
                    self._mark_down(cause, is_behind=fault is None)
                elif not self.healthy:
                    self.healthy, self.is_behind = True, False
                    logger.info("The worker %s is up.", self.url)
            except TimeoutError:
                if silent := self.last_heard < began:  # one that is sending replies is only busy
                    self._mark_down("it does not answer")
            except ClientSSLError as error:
                advice = "$SSL_CERT_FILE can name an authority"
                self._mark_down(f"its certificate is not trusted ({error.__cause__}). {advice}")
            except ClientError as error:
                if not _is_out_of_files(error):
                    self._mark_down("it cannot be reached")
            silences = silences + 1 if silent else 0
            for deadline in self._in_flight if silences >= options.health_failure_threshold else ():
                if not deadline.expired():
                    deadline.reschedule(0)
            await asyncio.sleep(options.health_check_interval_secs)

    async def _check(self) -> str | None:
        """Returns its fault, if it has one, and learns whether it needs a key."""
        status = await self._status("/health")
        if status != 200:
            return f"its /health gives {status}"
        if self.healthy and self.needs_key:  # one that has none is asked again, since a restart may give it one
            return None
        status = await self._status(KEYED_PATH)
        if status == 403:
            return "it gives 403, and may need its name in --allowed-hosts"
        if status >= 500:
            return None if self.healthy else f"its {KEYED_PATH} gives {status}"
        self.needs_key = status == 401
        return None

    async def _status(self, path: str) -> int:
        async with self._session.get(self.url + path, allow_redirects=False) as response:
            await response.read()
        self.last_heard = time.monotonic()
        return response.status

    def _mark_down(self, cause: str, is_behind: bool = False) -> None:
        if self.healthy or cause != self._fault:
            logger.warning("The worker %s is down: %s.", self.url, cause)
        self.healthy, self._fault, self.bootstrap_port = False, cause, None
        self.is_behind = is_behind


def _is_out_of_files(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


class Pool:
    """Workers that can stand in for each other."""

    def __init__(self, urls: Collection[str], role: str, session: ClientSession, options: RouterOptions) -> None:
        self.workers = [RemoteWorker(url, role, session) for url in urls]
        balance = Balance(options.balance_abs_threshold, options.balance_rel_threshold)
        self._policy: RoundRobin[RemoteWorker] = (
            CacheAware(balance) if options.policy == "cache_aware" else RoundRobin()
        )

    def healthy(self, tried: Collection[RemoteWorker] = ()) -> list[RemoteWorker]:
        return [worker for worker in self.workers if worker.healthy and worker not in tried]

    @contextmanager
    def acquire(self, request: ProxyRequest, candidates: Collection[RemoteWorker]) -> Iterator[RemoteWorker]:
        """The load counts from the moment of choice, or a burst would all go to one worker."""
        worker = self._policy.choose(request.prompt, {each: each.load for each in candidates})
        worker.load += (prompts := request.batch_size or 1)
        worker.requests += 1
        try:
            yield worker
        finally:
            worker.load -= prompts
