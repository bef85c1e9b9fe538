"""Reads the server-sent events (SSE) of a streamed completion or chat completion."""

from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import ClientSession
from msgspec import Struct, field

from headrace.client.endpoint import UNAVAILABLE, Endpoint, error_message, read_json
from headrace.errors import RequestError


class StatusError(RequestError):
    """The server has answered with an error's status, so no stream has begun."""


class Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    text: str | None = None  # of a completion
    delta: Delta = field(default_factory=Delta)  # of a chat
    finish_reason: str | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Chunk(Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Any = None


async def stream_completion(
    endpoint: Endpoint, session: ClientSession, path: str, body: dict[str, Any], on_chunk: Callable[[Chunk], None]
) -> None:
    async with endpoint.request(session, path, msgspec.json.encode(body | {"stream": True})) as response:
        if response.status != 200:
            raise StatusError(error_message(await read_json(response)), response.status)
        async for line in response.content:
            name, _, data = line.partition(b":")
            if name != b"data" or data.strip() in (b"", b"[DONE]"):
                continue
            try:
                chunk = msgspec.json.decode(data, type=Chunk)
            except msgspec.DecodeError as error:
                raise RequestError(f"{endpoint.url} sent what is no part of a completion: {error}.") from None
            if chunk.error:
                raise RequestError(error_message({"error": chunk.error}), UNAVAILABLE)
            on_chunk(chunk)
