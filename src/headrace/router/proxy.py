"""Passes one worker's reply to the client. Until its first bytes have gone, another worker may take over."""

import time
from typing import Any

import msgspec
from aiohttp import ClientResponse
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.router.request import ProxyRequest
from headrace.router.workers import Worker, WorkerLost, headers_of
from headrace.server.errors import ANTHROPIC_PATH, anthropic_error, describe_error, error_response

UNAVAILABLE = frozenset({502, 503})  # it is starting, has lost its engine or has a full queue
EVENT_END = b"\n\n"


class Proxy:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.begun = False
        self._scope = scope
        self._receive = receive
        self._send = send

    async def attempt(self, worker: Worker, inquiry: ProxyRequest) -> Response | None:
        """None once the client has its reply. Otherwise what to tell it, should no other worker do better."""
        try:
            async with worker.open(inquiry) as response:
                if response.status == 200 and response.content_type == "text/event-stream":
                    await self._stream(worker, response)
                    return None
                reply = await worker.read(response)
        except WorkerLost as error:
            if not self.begun:
                return error_response(inquiry.path, error)
            await self._write(_last_events(inquiry.path, error), more=False)
            return None
        if reply.status_code in UNAVAILABLE:
            return reply
        await self.whole(reply)
        return None

    async def whole(self, reply: Response) -> None:
        self.begun = True
        await reply(self._scope, self._receive, self._send)

    async def _stream(self, worker: Worker, response: ClientResponse) -> None:
        """Only whole events go on, so that an error can follow any of them."""
        held = b""
        async for chunk in response.content.iter_any():
            worker.heard = time.monotonic()
            events, end, held = (held + chunk).rpartition(EVENT_END)
            if end:
                await self._begin(response)
                await self._write(events + end, more=True)
        await self._begin(response)
        await self._write(held, more=False)

    async def _begin(self, response: ClientResponse) -> None:
        if not self.begun:
            self.begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers_of(response).raw})

    async def _write(self, body: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _last_events(path: str, error: Exception) -> bytes:
    """How a stream of that route fails."""
    if path == ANTHROPIC_PATH:
        return _named(anthropic_error(error))
    if path == "/v1/responses":
        details = {"code": "server_error", "message": str(error)}
        failed = {"type": "response.failed", "response": {"object": "response", "status": "failed", "error": details}}
        return _named({"type": "error", **details, "error": describe_error(error)}) + _named(failed)
    return b"data: %b\n\ndata: [DONE]\n\n" % msgspec.json.encode({"error": describe_error(error)})


def _named(event: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
