"""Broadcast routes: control and statistics requests that go to every worker, and the merging of their responses."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import msgspec
from starlette.responses import Response

from headrace.errors import RequestError
from headrace.router.request import ProxyRequest
from headrace.router.workers import RemoteWorker, WorkerLost
from headrace.server.app import ADMIN_PATHS
from headrace.server.auth import OPERATOR_PATHS
from headrace.server.errors import describe_error, error_response, json_response

CONTROL_PATHS = ADMIN_PATHS | OPERATOR_PATHS
STATS_PATHS = frozenset({"/server_info", "/get_server_info", "/get_load", "/v1/loads"})
CORS_HEADERS = ("access-control-", "vary")
RANK_FACTORS = ("dp_size", "pp_size", "tp_size")


async def broadcast_control(workers: Sequence[RemoteWorker], request: ProxyRequest) -> dict[RemoteWorker, Response]:
    requests = dict.fromkeys(workers, request)
    if request.path == "/init_weights_update_group":
        requests |= await _with_own_ranks(workers, request)
    return await _send_all(requests)


def merge_control_responses(replies: Mapping[RemoteWorker, Response]) -> Response:
    """A control request succeeds only if it does on every worker."""
    failed = {worker: reply for worker, reply in replies.items() if reply.status_code != 200}
    if not failed:
        return _success(list(replies.values()))
    worker, reply = next(iter(failed.items()))
    if not (succeeded := [each.url for each in replies if each not in failed]):
        return reply
    body = bytes(reply.body).decode(errors="replace")
    message = f"The workers now differ: {succeeded} have applied this, but {worker.url} has answered {body}"
    error = describe_error(RequestError(message, reply.status_code))
    return json_response(
        {"success": False, "message": message, "error_message": message, "error": error}, reply.status_code
    )


async def gather_stats(workers: Sequence[RemoteWorker], request: ProxyRequest) -> Response:
    """The first worker's reply, with the rows of all that answer."""
    replies = await _send_all(dict.fromkeys(workers, request))
    answers = {
        worker.url: msgspec.json.decode(reply.body) for worker, reply in replies.items() if reply.status_code == 200
    }
    if not answers:
        return replies[workers[0]]
    if request.path == "/get_load":
        return _with_cors_headers(replies[workers[0]], _rows(answers))
    key = "loads" if request.path == "/v1/loads" else "internal_states"
    rows = _rows({url: answer.get(key, []) for url, answer in answers.items()})
    return _with_cors_headers(replies[workers[0]], next(iter(answers.values())) | {key: rows})


async def _send_all(requests: Mapping[RemoteWorker, ProxyRequest]) -> dict[RemoteWorker, Response]:
    async def ask(worker: RemoteWorker, request: ProxyRequest) -> Response:
        try:
            return await worker.ask(request)
        except WorkerLost as error:
            return error_response(request.path, error)

    return dict(zip(requests, await asyncio.gather(*map(ask, requests, requests.values())), strict=True))


async def _with_own_ranks(workers: Sequence[RemoteWorker], request: ProxyRequest) -> dict[RemoteWorker, ProxyRequest]:
    """Each worker's ranks in a trainer's group follow those of the one before."""
    first, size = request.value("rank_offset", int), request.value("world_size", int)
    if first is None or size is None:
        raise RequestError("rank_offset and world_size must both be integers.")
    infos = await asyncio.gather(*(worker.info(request) for worker in workers))
    if all(infos):
        ranks = [prod(info.get(name, 1) for name in RANK_FACTORS) for info in infos]
    elif size > first and (size - first) % len(workers) == 0:  # the admin key does not open /server_info
        ranks = [(size - first) // len(workers)] * len(workers)
    else:
        raise RequestError(f"The ranks from {first} to {size - 1} cannot be shared by {len(workers)} workers.")
    *offsets, end = accumulate(ranks, initial=first)
    if end > size:
        raise RequestError(f"The workers take the ranks {first} to {end - 1}, but world_size is {size}.")
    return {worker: request.with_fields(rank_offset=offset) for worker, offset in zip(workers, offsets, strict=True)}


def _success(replies: list[Response]) -> Response:
    if b'"num_paused_requests"' not in bytes(replies[0].body):
        return replies[0]
    bodies = [msgspec.json.decode(reply.body) for reply in replies]
    paused = sum(each.get("num_paused_requests", 0) for each in bodies)
    return _with_cors_headers(replies[0], bodies[0] | {"num_paused_requests": paused})


def _with_cors_headers(reply: Response, content: Any) -> Response:
    """A JSON response with the CORS headers of a worker's `reply`, since the workers set that policy."""
    merged = json_response(content)
    merged.headers.update({name: value for name, value in reply.headers.items() if name.startswith(CORS_HEADERS)})
    return merged


def _rows(by_url: Mapping[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    return [row | {"worker": url} for url, rows in by_url.items() for row in rows]
