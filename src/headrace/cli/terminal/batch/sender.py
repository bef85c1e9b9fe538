"""Sends a batch's requests concurrently, and retries after a server's transient errors."""

import asyncio
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import ClientSession

from headrace.cli.terminal.batch.format import BatchRequest, BatchResult, Fault, Line, Response, make_row
from headrace.cli.terminal.batch.settings import Settings, served_settings
from headrace.client.endpoint import UNAVAILABLE, Endpoint, error_message, read_json
from headrace.client.printable import one_line
from headrace.errors import EngineError, RequestError

RETRYABLE_STATUSES = frozenset({408, 429, 502, UNAVAILABLE, 504})
MIN_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 2.0
DEFAULT_MAX_RUNNING = 256  # for a server that does not tell
SPARE_FILES = 64


class Sender:
    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        lines: Iterator[Line],
        add_row: Callable[[BatchResult], None],
        retry_seconds: float,
    ) -> None:
        self.last_error: str | None = None  # why a request was last retried, unless one has been answered since
        self._endpoint = endpoint
        self._settings = settings
        self._lines = lines
        self._add_row = add_row
        self._retry_seconds = retry_seconds
        self._last_answer = 0.0
        self._given_up: list[tuple[Line, RequestError]] = []

    async def run(self, concurrency: int | None) -> None:
        # By default twice the server's limit, so that a request is waiting for each one that finishes.
        workers = _within_file_limit(concurrency or 2 * await self._max_running_requests())
        try:
            async with self._endpoint.session() as session, asyncio.TaskGroup() as tasks:
                for _ in range(workers):
                    tasks.create_task(self._work(session))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if self._given_up:
            line, error = self._given_up[-1]
            raise EngineError(
                f"Line {line.number} got no answer in {self._retry_seconds:g} seconds of retries. {error}"
            )

    async def _max_running_requests(self) -> int:
        with suppress(RequestError):
            match await self._endpoint.get("/server_info"):
                case {"max_running_requests": int(max_running), "internal_states": list(replicas)}:
                    return max(1, max_running * len(replicas))
        return DEFAULT_MAX_RUNNING

    async def _work(self, session: ClientSession) -> None:
        """A task whose retries time out leaves its line to the others: the server may be busy with theirs."""
        while line := next(self._lines, None) or (self._given_up.pop()[0] if self._given_up else None):
            try:
                self._add_row(await self._send_with_retries(session, line))
            except RequestError as error:
                self._given_up.append((line, error))
                return

    async def _send_with_retries(self, session: ClientSession, line: Line) -> BatchResult:
        first_failure, backoff = None, MIN_BACKOFF_SECONDS
        while True:
            try:
                if first_failure:  # the server may have come back with another model
                    self._check(await served_settings(self._endpoint))
                row = await self._send(session, line)
            except RequestError as error:
                self.last_error = str(error)
                first_failure = first_failure or time.monotonic()
                if time.monotonic() >= max(first_failure, self._last_answer) + self._retry_seconds:
                    raise
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            else:
                self._last_answer, self.last_error = time.monotonic(), None
                return row

    async def _send(self, session: ClientSession, line: Line) -> BatchResult:
        """Raises a `RequestError` for anything that a retry may fix."""
        request = msgspec.json.decode(line.text, type=BatchRequest)
        async with self._endpoint.request(session, request.url, bytes(request.body)) as reply:
            status, body = reply.status, await read_json(reply)
        if status in RETRYABLE_STATUSES or (status < 400 and not isinstance(body, dict)):
            raise RequestError(f"The server answered {status}: {error_message(body)}", UNAVAILABLE)
        if _was_aborted(body):
            raise RequestError("The server aborted the request.", UNAVAILABLE)
        match body:
            case {"choices": _, "metadata": {"weight_version": version}} if self._settings.flags is not None:
                self._check(Settings(self._settings.sources, flags=self._settings.flags | {"weight_version": version}))
        if not isinstance(body, dict):
            body = {"error": {"message": error_message(body)}}
        response = Response(status, reply.headers.get("x-request-id") or str(body.get("id", line.id)), body)
        fault = None if status == 200 else Fault(f"http_{status}", error_message(body))
        return make_row(line, response, fault, self._settings)

    def _check(self, now: Settings) -> None:
        if difference := next(self._settings.differences(now), None):
            raise EngineError(f"The server has changed. The batch began with {one_line(difference)}.")


def _was_aborted(body: Any) -> bool:
    """As by an operator, or by a pause for new weights. Such a reply is a 200, with what had been written."""
    match body:
        case {"choices": list(choices)}:
            return any(isinstance(choice, dict) and choice.get("finish_reason") == "abort" for choice in choices)
        case {"status": "incomplete", "incomplete_details": {"reason": None}}:
            return True
    return False


def _within_file_limit(workers: int) -> int:
    """A request takes two sockets where the server is in this process, and many systems allow 256 unless asked."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * workers + SPARE_FILES
    if 0 <= allowed < wanted:  # a negative one is no limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised := wanted if most < 0 else min(wanted, most), most))
            allowed = raised
        return max(1, (allowed - SPARE_FILES) // 2)
    return workers
