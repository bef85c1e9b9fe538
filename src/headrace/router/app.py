"""`headrace route`, as an ASGI application. It has no key of its own: each request takes its own to the workers."""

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
from headrace.router.broadcast import ORDER_PATHS, SURVEY_PATHS, merge_order_replies, send_order, survey
from headrace.router.keys import Keys
from headrace.router.options import RouterOptions
from headrace.router.pd import PDProxy
from headrace.router.proxy import Proxy
from headrace.router.request import ProxyRequest
from headrace.router.updates import Updates
from headrace.router.workers import Pool, Worker
from headrace.server.auth import HEALTH_PATHS
from headrace.server.body_budget import Budget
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
    (CounterMetricFamily, "failures", "Exchanges with it that broke off."),
)

logger = logging.getLogger(__name__)


class Scrape(NamedTuple):
    workers: Sequence[Worker]
    shows_urls: bool  # or else a worker is known by its number

    def collect(self) -> Iterator[Metric]:
        for kind, name, about in METRICS:
            family = kind(f"headrace_router:worker_{name}", about, labels=["worker", "role"])
            for number, worker in enumerate(self.workers):
                label = worker.url if self.shows_urls else str(number)
                family.add_metric([label, worker.role], float(getattr(worker, name)))
            yield family


class Router:
    def __init__(self, options: RouterOptions, session: ClientSession) -> None:
        self._options = options
        self._pool = Pool(options.worker_urls, "decode" if options.prefill_urls else "regular", session, options)
        prefills = Pool(options.prefill_urls, "prefill", session, options)
        self._pairing = PDProxy(prefills, options.prefill_urls)
        self.workers = self._pool.workers + prefills.workers
        self._keys = Keys(self.workers)
        self._updates = Updates(self.workers)
        self._hosts = Hosts(options.host, options.allowed_hosts, (), bool(options.ssl_certfile))
        self._budget = Budget(options.max_buffered_bytes)

    async def watch(self) -> None:
        """Checks the workers' health, until it is cancelled."""
        await asyncio.gather(*(worker.watch(self._options, self._updates.lag_of) for worker in self.workers))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        relay = Proxy(scope, receive, send)
        try:
            with self._budget.reserve(scope):
                await self._serve(Request(scope, receive), relay)
        except RequestError as error:
            await relay.whole(error_response(scope["path"], error))
        except ClientDisconnect:
            pass

    async def _serve(self, request: Request, relay: Proxy) -> None:
        inquiry = ProxyRequest.of(request)
        if not inquiry.is_public:
            needs_key = self._keys.are_needed and inquiry.path != "/metrics"
            if error := self._hosts.refusal(request.scope, needs_key):
                raise error
            if inquiry.path in LISTING_PATHS:
                return await relay.whole(await self._list_workers(inquiry))
            if refusal := await self._refuse_key(inquiry):
                return await relay.whole(refusal)
            inquiry = replace(inquiry, body=await read_bytes(request))
        if reply := await self._answer(inquiry):
            return await relay.whole(reply)
        return await _unless_client_leaves(self._forward(relay, inquiry), request.receive)

    async def _refuse_key(self, inquiry: ProxyRequest) -> Response | None:
        """A key that was once accepted is not asked about again, since the worker checks each request anyway."""
        if self._keys.admits(inquiry):
            return None
        if refusal := await self._keys.ask(inquiry):
            return refusal
        if not self._keys.admits(inquiry):
            raise RequestError(NO_WORKER, 503)
        return None

    async def _list_workers(self, inquiry: ProxyRequest) -> Response:
        """Their URLs are only for a client that they accept. Metrics need no key, as on a server."""
        if inquiry.method != "GET":
            raise RequestError(f"Method Not Allowed: {inquiry.method} {inquiry.path}", 405)
        refusal = await self._keys.ask(inquiry)
        shows_urls = refusal is None and self._keys.admits(inquiry)
        if inquiry.path == "/metrics":
            return Response(generate_latest(Scrape(self.workers, shows_urls)), media_type=CONTENT_TYPE_LATEST)
        return refusal or json_response({"workers": [_describe(worker, shows_urls) for worker in self.workers]})

    async def _answer(self, inquiry: ProxyRequest) -> Response | None:
        """None if any one worker can. An order goes on if its client leaves, so that the workers stay alike."""
        if inquiry.method == "OPTIONS":
            return None
        if inquiry.path == "/abort_request" and (busy := [each for each in self.workers if each.healthy or each.load]):
            return merge_order_replies(await send_order(busy, inquiry))  # one that drains still has requests
        if not self._pool.healthy():
            raise RequestError(NO_WORKER, 503)
        if inquiry.path in HEALTH_PATHS:
            return Response()
        if inquiry.path in SURVEY_PATHS:
            return await survey([worker for worker in self.workers if worker.healthy], inquiry)
        if inquiry.path in ORDER_PATHS:
            if absent := [worker.url for worker in self.workers if not (worker.healthy or worker.is_behind)]:
                logger.warning("These workers are down, and miss %s: %s.", inquiry.path, ", ".join(absent))
            return await self._updates.order(inquiry)
        return None

    async def _forward(self, relay: Proxy, inquiry: ProxyRequest) -> None:
        tried: list[Worker] = []
        failure: Response | None = error_response(inquiry.path, RequestError(NO_WORKER, 503))
        while failure and len(tried) <= self._options.retry_max_retries and (others := self._pool.healthy(tried)):
            with self._pool.lease(inquiry, others) as worker:
                tried.append(worker)
                failure = await self._pairing.attempt(relay, worker, inquiry)
        if failure:
            await relay.whole(failure)


async def _unless_client_leaves(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work), group.create_task(client_leaves(receive))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


def _describe(worker: Worker, shows_url: bool) -> dict[str, Any]:
    url = worker.url if shows_url else None
    return {"url": url, "worker_type": worker.role, "is_healthy": worker.healthy, "load": worker.load}
