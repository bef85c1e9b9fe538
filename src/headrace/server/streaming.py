"""Runs a call's requests and sends the response, whole or as server-sent events (SSE). A disconnect aborts them."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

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
from headrace.server.sse import DONE, data_event

INLINE_CHILDREN = 64
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class ResponseBuilder(Protocol):
    """Formats outputs as one API's responses and stream events."""

    def whole(self, completions: list[RequestState]) -> Any: ...

    def events(self, completion: RequestState) -> Iterable[Any]:
        """For a completion that has changed."""
        return ()

    def last_events(self, completions: list[RequestState]) -> Iterable[Any]:
        return ()


class GenerationResponse(Response):
    """Streams as SGLang and chat completions do. For another framing, override the three public members."""

    terminator: ClassVar[bytes] = DONE
    frame = staticmethod(data_event)

    def __init__(self, frontend: AsyncEngine, children: Sequence[ChildRequest], builder: ResponseBuilder) -> None:
        super().__init__()
        self._frontend = frontend
        self._children = children
        self._builder = builder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservation_of(scope).grow_to(_media_bytes(self._children))  # a file from a URL was not in the body
        with self._frontend.generate(self._children) as collector:
            watcher = asyncio.create_task(_watch_client(receive, collector))
            try:
                if self._children[0].request.stream:
                    await self._stream(collector, send)
                else:
                    async for _ in collector.updates():
                        pass
                    whole = partial(self._builder.whole, collector.completions)
                    # Logprobs or vectors can have millions of entries, and other streams must flow on meanwhile.
                    large = self._children[0].engine_request.extras or len(self._children) > INLINE_CHILDREN
                    reply = await asyncio.to_thread(whole) if large else whole()
                    await json_response(reply)(scope, receive, send)
            finally:
                watcher.cancel()

    def failure_events(self, error: Exception) -> Iterable[Any]:
        """For a failure after the headers have gone."""
        return [{"error": describe_error(error)}]

    async def _stream(self, collector: OutputCollector, send: Send) -> None:
        begun = False
        try:
            async for changed in collector.updates():
                chunk = self._encode([event for completion in changed for event in self._builder.events(completion)])
                if not begun:  # only now, so that a grammar that will not compile is still a 400
                    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
                    begun = True
                if chunk:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            ending = self._encode(self._builder.last_events(collector.completions))
        except (RequestError, EngineError, ClientDisconnect) as error:
            if not begun:
                raise
            ending = self._encode(self.failure_events(error))
        await send({"type": "http.response.body", "body": ending + self.terminator})

    def _encode(self, events: Iterable[Any]) -> bytes:
        return b"".join(map(self.frame, events))


def _media_bytes(children: Sequence[ChildRequest]) -> int:
    mm_data = (mm_item.mm_data for child in children for mm_item in child.engine_request.media)
    return sum({id(each.data): len(each.data) for each in mm_data if each}.values())  # samples share their files


async def client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _watch_client(receive: Receive, collector: OutputCollector) -> None:
    await client_leaves(receive)
    collector.fail(ClientDisconnect())
