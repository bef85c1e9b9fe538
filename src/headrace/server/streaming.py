"""Runs a call's jobs and answers it, whole or as server-sent events, for as long as the client is there."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from headrace.errors import EngineError, RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.output_collector import OutputCollector
from headrace.frontend.output_processor import RequestState
from headrace.frontend.request import ChildRequest
from headrace.server.body_budget import reservation_of
from headrace.server.errors import describe_error, json_response

INLINE_JOBS = 64
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class ResponseBuilder(Protocol):
    """How one protocol words its answers."""

    def whole(self, completions: list[RequestState]) -> Any: ...

    def events(self, completion: RequestState) -> Iterable[Any]:
        """For a completion that has changed."""
        return ()

    def last_events(self, completions: list[RequestState]) -> Iterable[Any]:
        return ()


class GenerationResponse(Response):
    """Streams as SGLang and chat completions do. For another framing, override the three public members."""

    terminator: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self, frontend: AsyncEngine, jobs: Sequence[ChildRequest], replies: ResponseBuilder) -> None:
        super().__init__()
        self._frontend = frontend
        self._jobs = jobs
        self._replies = replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservation_of(scope).grow_to(_media_bytes(self._jobs))  # a file from a URL was not in the body
        with self._frontend.generate(self._jobs) as generation:
            watcher = asyncio.create_task(_watch_client(receive, generation))
            try:
                if self._jobs[0].request.stream:
                    await self._stream(generation, send)
                else:
                    async for _ in generation.updates():
                        pass
                    whole = partial(self._replies.whole, generation.completions)
                    # Logprobs or vectors can have millions of entries, and other streams must flow on meanwhile.
                    large = self._jobs[0].submit.logprobs or len(self._jobs) > INLINE_JOBS
                    reply = await asyncio.to_thread(whole) if large else whole()
                    await json_response(reply)(scope, receive, send)
            finally:
                watcher.cancel()

    def frame(self, event: Any) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(event)

    def failure_events(self, error: Exception) -> Iterable[Any]:
        """For a failure after the headers have gone."""
        return [{"error": describe_error(error)}]

    async def _stream(self, generation: OutputCollector, send: Send) -> None:
        begun = False
        try:
            async for changed in generation.updates():
                chunk = self._encode([event for completion in changed for event in self._replies.events(completion)])
                if not begun:  # only now, so that a grammar that will not compile is still a 400
                    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
                    begun = True
                if chunk:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            ending = self._encode(self._replies.last_events(generation.completions))
        except (RequestError, EngineError, ClientDisconnect) as error:
            if not begun:
                raise
            ending = self._encode(self.failure_events(error))
        await send({"type": "http.response.body", "body": ending + self.terminator})

    def _encode(self, events: Iterable[Any]) -> bytes:
        return b"".join(map(self.frame, events))


def _media_bytes(jobs: Sequence[ChildRequest]) -> int:
    uploads = (mm_item.upload for job in jobs for mm_item in job.submit.media)
    return sum({id(each.data): len(each.data) for each in uploads if each}.values())  # samples share their files


async def client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _watch_client(receive: Receive, generation: OutputCollector) -> None:
    await client_leaves(receive)
    generation.fail(ClientDisconnect())
