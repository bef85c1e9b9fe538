"""The router's ASGI app (`headrace route`). It has no API key: it forwards each request's own to the workers."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from aiohttp import ClientSession
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.errors import RequestError
from headrace.router.broadcast import (
    CONTROL_PATHS,
    STATS_PATHS,
    broadcast_control,
    gather_stats,
    merge_control_responses,
)
from headrace.router.keys import Keys
from headrace.router.options import RouterOptions
from headrace.router.pd import PDProxy
from headrace.router.proxy import Proxy
from headrace.router.request import ProxyRequest
from headrace.router.updates import Updates
from headrace.router.workers import Pool, RemoteWorker
from headrace.server.auth import HEALTH_PATHS
from headrace.server.body_budget import BodyBudget
from headrace.server.errors import error_response, json_response
from headrace.server.hosts import Hosts
from headrace.server.request_body import read_bytes
from headrace.server.streaming import client_leaves

LISTING_PATHS = frozenset({"/workers", "/metrics"})
NO_WORKER = "No worker is healthy. GET /workers lists them."
METRICS = (
    (GaugeMetricFamily, "healthy", "Whether a worker is given requests."),
    (GaugeMetricFamily, "load", "Prompts that it has yet to answer."),
    (CounterMetricFamily, "requests", "Requests that were routed to it."),
    (CounterMetricFamily, "failures", "Connections to it that failed."),
)

logger = logging.getLogger(__name__)


class WorkerCollector(NamedTuple):
    workers: Sequence[RemoteWorker]
    shows_urls: bool  # or else a worker is known by its number

    def collect(self) -> Iterator[Metric]:
        for kind, name, description in METRICS:
            family = kind(f"headrace_router:worker_{name}", description, labels=["worker", "role"])
            for number, worker in enumerate(self.workers):
                label = worker.url if self.shows_urls else str(number)
                family.add_metric([label, worker.role], float(getattr(worker, name)))
            yield family


class Router:
    def __init__(self, options: RouterOptions, session: ClientSession) -> None:
        self._options = options
        self._pool = Pool(options.workers, "decode" if options.prefill_urls else "regular", session, options)
        prefills = Pool(options.prefill_urls, "prefill", session, options)
        self._pd_proxy = PDProxy(prefills, options.prefill_urls)
        self.workers = self._pool.workers + prefills.workers
        self._keys = Keys(self.workers)
        self._updates = Updates(self.workers)
        self._hosts = Hosts(options.host, options.allowed_hosts, (), bool(options.ssl_certfile))
        self._budget = BodyBudget(options.max_buffered_bytes)

    async def watch(self) -> None:
        """Checks the workers' health, until it is cancelled."""
        await asyncio.gather(*(worker.watch(self._options, self._updates.lag_of) for worker in self.workers))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        proxy = Proxy(scope, receive, send)
        try:
            with self._budget.reserve(scope):
                await self._serve(Request(scope, receive), proxy)
        except RequestError as error:
            await proxy.send_response(error_response(scope["path"], error))
        except ClientDisconnect:
            pass

    async def _serve(self, http_request: Request, proxy: Proxy) -> None:
        request = ProxyRequest.of(http_request)
        if not request.is_public:
            needs_key = self._keys.are_needed and request.path != "/metrics"
            if error := self._hosts.refusal(http_request.scope, needs_key):
                raise error
            if request.path in LISTING_PATHS:
                return await proxy.send_response(await self._list_workers(request))
            if rejection := await self._check_key(request):
                return await proxy.send_response(rejection)
            request = replace(request, body=await read_bytes(http_request))
        if reply := await self._handle_in_router(request):
            return await proxy.send_response(reply)
        return await _cancel_on_disconnect(self._forward(proxy, request), http_request.receive)

    async def _check_key(self, request: ProxyRequest) -> Response | None:
        """A key that was once accepted is not asked about again, since the worker checks each request anyway."""
        if self._keys.admits(request):
            return None
        if rejection := await self._keys.ask(request):
            return rejection
        if not self._keys.admits(request):
            raise RequestError(NO_WORKER, 503)
        return None

    async def _list_workers(self, request: ProxyRequest) -> Response:
        """Their URLs are only for a client that they accept. Metrics need no key, as on a server."""
        if request.method != "GET":
            raise RequestError(f"Method Not Allowed: {request.method} {request.path}", 405)
        rejection = await self._keys.ask(request)
        shows_urls = rejection is None and self._keys.admits(request)
        if request.path == "/metrics":
            return Response(generate_latest(WorkerCollector(self.workers, shows_urls)), media_type=CONTENT_TYPE_LATEST)
        return rejection or json_response({"workers": [_describe(worker, shows_urls) for worker in self.workers]})

    async def _handle_in_router(self, request: ProxyRequest) -> Response | None:
        """None if any one worker can answer. A broadcast outlives its client, so that the workers stay in sync."""
        if request.method == "OPTIONS":
            return None
        if request.path == "/abort_request" and (busy := [each for each in self.workers if each.healthy or each.load]):
            return merge_control_responses(await broadcast_control(busy, request))  # one that drains still has requests
        if not self._pool.healthy():
            raise RequestError(NO_WORKER, 503)
        if request.path in HEALTH_PATHS:
            return Response()
        if request.path in STATS_PATHS:
            return await gather_stats([worker for worker in self.workers if worker.healthy], request)
        if request.path in CONTROL_PATHS:
            if absent := [worker.url for worker in self.workers if not (worker.healthy or worker.is_behind)]:
                logger.warning("These workers are down, and miss %s: %s.", request.path, ", ".join(absent))
            return await self._updates.broadcast(request)
        return None

    async def _forward(self, proxy: Proxy, request: ProxyRequest) -> None:
        tried: list[RemoteWorker] = []
        failure: Response | None = error_response(request.path, RequestError(NO_WORKER, 503))
        while failure and len(tried) <= self._options.retry_max_retries and (others := self._pool.healthy(tried)):
            with self._pool.acquire(request, others) as worker:
                tried.append(worker)
                failure = await self._pd_proxy.attempt(proxy, worker, request)
        if failure:
            await proxy.send_response(failure)


async def _cancel_on_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work), group.create_task(client_leaves(receive))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


def _describe(worker: RemoteWorker, shows_url: bool) -> dict[str, Any]:
    url = worker.url if shows_url else None
    return {"url": url, "worker_type": worker.role, "is_healthy": worker.healthy, "load": worker.load}
