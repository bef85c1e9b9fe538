"""Reads, bounds and validates a request's JSON body: the `json_route` decorator."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import numpy as np
from fastapi import Request, Response
from pydantic_core import from_json

from headrace.errors import RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.limits import MAX_CONTAINERS, MAX_VALUES
from headrace.frontend.protocol.fields import Fields, parse
from headrace.server.body_budget import SMALL_BYTES, reservation_of
from headrace.server.errors import MAX_BODY_BYTES, frontend_of

MAX_DEPTH = 200  # the parser's own, which cannot be set
INLINE_BODY_BYTES = 32 << 10  # a larger body is parsed and tokenised on another thread, so that streams flow on
SCAN_BYTES = 1 << 20
MEDIA_KEYS = ("image_data", "audio_data", "image_url", "audio_url", "input_audio", "image", "source")  # of any route

Body = TypeVar("Body", bound=Fields)
Made = TypeVar("Made")
Handler = Callable[[AsyncEngine, Body], Response | Awaitable[Response]]
Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


def json_route(
    kind: type[Body], refusal: Callable[[RequestError], Response] | None = None
) -> Callable[[Handler[Body]], Endpoint]:
    """Makes an endpoint of a function of the body. `kind` both checks the body and describes it in /openapi.json.

    A plain function may run on any thread, and a coroutine runs on the loop. `refusal` formats the route's errors.
    """

    def decorate(handle: Handler[Body]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            frontend = frontend_of(request)
            try:
                reply = await _read(request, lambda raw: handle(frontend, parse(kind, raw, remote=True)))
                return reply if isinstance(reply, Response) else await reply
            except RequestError as error:
                if refusal is None:
                    raise
                return refusal(error)

        endpoint.__name__ = handle.__name__
        vars(endpoint)["body"] = kind
        return endpoint

    return decorate


def body_of(endpoint: Callable[..., Any]) -> type[Fields] | None:
    return getattr(endpoint, "body", None)


async def read_bytes(request: Request) -> bytes:
    """A body that is safe to parse. One that declares too great a length is refused before any of it is read."""
    _check_length(int(request.headers.get("content-length", 0)))
    received = bytearray()  # and not a list, which a client could fill with chunks of one byte
    reservation = reservation_of(request.scope)
    async with reservation.uploading():
        async for chunk in request.stream():
            received += chunk
            _check_length(len(received))
            reservation.grow_to(len(received))
    body = bytes(received)
    received.clear()
    if len(body) > MAX_CONTAINERS:
        await asyncio.to_thread(_check_values, body)
    return body


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Split the call.", 413)


def _check_values(body: bytes) -> None:
    """Counts brackets and commas outside of strings, without making a Python object for any."""
    if body.count(b"[") + body.count(b"{") <= MAX_CONTAINERS and body.count(b",") < MAX_VALUES:
        return
    unescaped = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    counts, in_string = np.zeros(256, np.int64), False
    for start in range(0, len(unescaped), SCAN_BYTES):
        piece = unescaped[start : start + SCAN_BYTES]
        quoted = np.logical_xor.accumulate(piece == ord('"')) ^ in_string
        counts += np.bincount(piece[~quoted], minlength=256)
        in_string = quoted[-1]
        if counts[ord("[")] + counts[ord("{")] > MAX_CONTAINERS:
            raise RequestError(f"The body has over {MAX_CONTAINERS} lists and objects. Split the call.", 413)
        if counts[ord(",")] >= MAX_VALUES:
            raise RequestError(f"The body has over {MAX_VALUES} values. Split the call.", 413)


async def _read(request: Request, prepare: Callable[[Any], Made]) -> Made:
    """Hands the body's JSON to `prepare`. The content type is not looked at, since `curl -d` gets it wrong."""
    body = await read_bytes(request)

    if not frontend_of(request).bundle.engine_config.takes_media:
        return await _run(request, body, lambda: prepare(_decode(body)))
    raw, has_media = await _run(request, body, lambda: (raw := _decode(body), _has_media(raw)))
    if has_media:  # these can wait for a URL, so they have threads of their own
        return await asyncio.get_running_loop().run_in_executor(request.app.state.media_threads, prepare, raw)
    return await _run(request, body, lambda: prepare(raw))


async def _run(request: Request, body: bytes, work: Callable[[], Made]) -> Made:
    """Large bodies have threads of their own, so that no small one waits behind them."""
    if len(body) <= INLINE_BODY_BYTES:
        return work()
    threads = request.app.state.large_body_threads if len(body) > SMALL_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(threads, work)


def _decode(body: bytes) -> Any:
    try:
        return from_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")  # NaN passes, to be refused by its field
    except ValueError as error:
        if "recursion limit" in str(error):
            raise RequestError(f"The body nests lists and objects more than {MAX_DEPTH} deep.") from None
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}") from None


def _has_media(raw: Any) -> bool:
    if isinstance(raw, dict):
        return any(raw.get(key) for key in MEDIA_KEYS) or any(map(_has_media, raw.values()))
    return isinstance(raw, list) and any(_has_media(each) for each in raw if isinstance(each, dict | list))
