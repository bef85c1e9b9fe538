"""The reverse proxy: forwards one worker's response. Until its first bytes are sent, another worker may be tried."""

import time

from aiohttp import ClientResponse
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.router.request import ProxyRequest
from headrace.router.workers import RemoteWorker, WorkerLost, headers_of
from headrace.server.errors import ANTHROPIC_PATH, anthropic_error, describe_error, error_response
from headrace.server.sse import DONE, data_event, named_event

UNAVAILABLE = frozenset({502, 503})  # it is starting, has lost its engine or has a full queue
EVENT_END = b"\n\n"


class Proxy:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.begun = False
        self._scope = scope
        self._receive = receive
        self._send = send

    async def attempt(self, worker: RemoteWorker, request: ProxyRequest) -> Response | None:
        """None once the client has its response. Otherwise the error to send, unless a retry does better."""
        try:
            async with worker.open(request) as response:
                if response.status == 200 and response.content_type == "text/event-stream":
                    await self._stream(worker, response)
                    return None
                reply = await worker.read(response)
        except WorkerLost as error:
            if not self.begun:
                return error_response(request.path, error)
            await self._write(_error_events(request.path, error), more=False)
            return None
        if reply.status_code in UNAVAILABLE:
            return reply
        await self.send_response(reply)
        return None

    async def send_response(self, reply: Response) -> None:
        self.begun = True
        await reply(self._scope, self._receive, self._send)

    async def _stream(self, worker: RemoteWorker, response: ClientResponse) -> None:
        """Forwards only complete SSE events, so that an error can follow any of them."""
        partial_event = b""
        async for chunk in response.content.iter_any():
            worker.last_heard = time.monotonic()
            events, end, partial_event = (partial_event + chunk).rpartition(EVENT_END)
            if end:
                await self._begin(response)
                await self._write(events + end, more=True)
        await self._begin(response)
        await self._write(partial_event, more=False)

    async def _begin(self, response: ClientResponse) -> None:
        if not self.begun:
            self.begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers_of(response).raw})

    async def _write(self, body: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _error_events(path: str, error: Exception) -> bytes:
    """The SSE events that end a failed stream on that route."""
    if path == ANTHROPIC_PATH:
        return named_event(anthropic_error(error))
    if path == "/v1/responses":
        details = {"code": "server_error", "message": str(error)}
        failed = {"type": "response.failed", "response": {"object": "response", "status": "failed", "error": details}}
        return named_event({"type": "error", **details, "error": describe_error(error)}) + named_event(failed)
    return data_event({"error": describe_error(error)}) + DONE
