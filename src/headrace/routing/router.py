"""`headrace route`, as an ASGI application. It holds no key: each request takes its own to the workers."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator
from typing import Any

from aiohttp import ClientSession
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.contract.errors import RequestError
from headrace.routing.broadcast import ORDER_PATHS, SURVEY_PATHS, order, survey
from headrace.routing.inquiry import Inquiry
from headrace.routing.options import RouterOptions
from headrace.routing.pairing import Pairing
from headrace.routing.relay import Relay
from headrace.routing.workers import Pool, Worker
from headrace.server.respond import client_leaves
from headrace.server.wire import error_response, json_response

HEALTH_PATHS = frozenset({"/health", "/health_generate", "/ready"})
METRICS = (
    (GaugeMetricFamily, "healthy", "Whether a worker is given requests."),
    (GaugeMetricFamily, "load", "Prompts that it has yet to answer."),
    (CounterMetricFamily, "requests", "Requests that were routed to it."),
    (CounterMetricFamily, "failures", "Exchanges with it that broke off."),
)

logger = logging.getLogger(__name__)


class Router:
    def __init__(self, options: RouterOptions, session: ClientSession) -> None:
        self._options = options
        self._pool = Pool(options.worker_urls, "decode" if options.prefill_urls else "regular", session, options)
        prefills = Pool(options.prefill_urls, "prefill", session, options)
        self._pairing = Pairing(prefills, options.prefill_urls)
        self.workers = self._pool.workers + prefills.workers

    async def watch(self) -> None:
        """Checks the workers' health, until it is cancelled."""
        await asyncio.gather(*(worker.watch(self._options) for worker in self.workers))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        relay = Relay(scope, receive, send)
        try:
            inquiry = await Inquiry.read(Request(scope, receive))
            if reply := await self._answer(inquiry):
                await relay.whole(reply)
            else:
                await _unless_client_leaves(self._forward(relay, inquiry), receive)
        except RequestError as error:
            await relay.whole(error_response(scope["path"], error))
        except ClientDisconnect:
            pass

    def collect(self) -> Iterator[Metric]:
        for kind, name, about in METRICS:
            family = kind(f"headrace_router:worker_{name}", about, labels=["worker", "role"])
            for worker in self.workers:
                family.add_metric([worker.url, worker.role], float(getattr(worker, name)))
            yield family

    async def _answer(self, inquiry: Inquiry) -> Response | None:
        """None if any one worker can. An order goes on if its client leaves, so that the workers stay alike."""
        if inquiry.method == "OPTIONS":
            return None
        if inquiry.method == "GET" and inquiry.path == "/metrics":
            return Response(generate_latest(self), media_type=CONTENT_TYPE_LATEST)
        if inquiry.method == "GET" and inquiry.path == "/workers":
            return json_response({"workers": list(map(_describe, self.workers))})
        if inquiry.path == "/abort_request" and (busy := [each for each in self.workers if each.healthy or each.load]):
            return await order(busy, inquiry)  # one that drains still has requests
        if not self._pool.healthy():
            raise RequestError("No worker is healthy. GET /workers lists them.", 503)
        if inquiry.path in HEALTH_PATHS:
            return Response()
        healthy = [worker for worker in self.workers if worker.healthy]
        if inquiry.path in SURVEY_PATHS:
            return await survey(healthy, inquiry)
        if inquiry.path in ORDER_PATHS:
            if absent := [worker.url for worker in self.workers if not worker.healthy]:
                logger.warning("These workers are down, and miss %s: %s.", inquiry.path, ", ".join(absent))
            return await order(healthy, inquiry)
        return None

    async def _forward(self, relay: Relay, inquiry: Inquiry) -> None:
        tried: list[Worker] = []
        failure: Response | None = error_response(inquiry.path, RequestError("No worker is healthy.", 503))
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


def _describe(worker: Worker) -> dict[str, Any]:
    return {"url": worker.url, "worker_type": worker.role, "is_healthy": worker.healthy, "load": worker.load}
