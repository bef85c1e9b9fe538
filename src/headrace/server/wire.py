"""JSON bodies in, and JSON replies and errors out."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from pydantic_core import from_json

from headrace.contract.errors import RequestError
from headrace.frontend import Frontend

MAX_BODY_BYTES = 64 << 20
INLINE_BODY_BYTES = 32 << 10  # a larger body is parsed and tokenised on another thread, so that streams flow on
MEDIA_KEYS = ("image_data", "audio_data", "image_url", "audio_url", "input_audio", "image", "source")  # of any route
ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}
RETRY_SECONDS = 1
ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}

Prepared = TypeVar("Prepared")
Made = TypeVar("Made")


def frontend_of(request: Request) -> Frontend:
    frontend: Frontend = request.app.state.frontend
    return frontend


async def read_body(request: Request, prepare: Callable[[Any], Prepared]) -> Prepared:
    """Hands the body's JSON to `prepare`. The content type is not looked at, since `curl -d` gets it wrong."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", 413)

    def parse() -> Any:
        try:
            return from_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")  # NaN passes, to be refused by its field
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON in UTF-8: {error}") from None

    async def run(work: Callable[[], Made]) -> Made:
        return work() if len(body) <= INLINE_BODY_BYTES else await asyncio.to_thread(work)

    if not frontend_of(request).text.start.takes_media:
        return await run(lambda: prepare(parse()))
    raw, has_media = await run(lambda: (raw := parse(), _has_media(raw)))
    if has_media:  # these can wait for a URL, so they have threads of their own
        return await asyncio.get_running_loop().run_in_executor(request.app.state.media_threads, prepare, raw)
    return await run(lambda: prepare(raw))


def _has_media(raw: Any) -> bool:
    if isinstance(raw, dict):
        return any(raw.get(key) for key in MEDIA_KEYS) or any(map(_has_media, raw.values()))
    return isinstance(raw, list) and any(_has_media(each) for each in raw if isinstance(each, dict | list))


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def describe_error(error: Exception) -> dict[str, Any]:
    status = error.status if isinstance(error, RequestError) else 503
    return {"message": str(error), "type": ERROR_TYPES.get(status, "RequestError"), "param": None, "code": status}


def anthropic_error(error: Exception) -> dict[str, Any]:
    status = describe_error(error)["code"]
    kind = ANTHROPIC_ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def unauthorized(path: str) -> Response:
    if path.startswith(ANTHROPIC_PATH):
        return error_response(path, RequestError("The API key is missing or wrong.", 401))
    return json_response({"error": "Unauthorized"}, 401)


def error_response(path: str, error: Exception) -> Response:
    """OpenAI's clients read the nested object. Under /v1, SGLang's read the same keys at the top."""
    details = describe_error(error)
    flat = {"object": "error", **details} if path.startswith("/v1/") else {}
    content = anthropic_error(error) if path.startswith(ANTHROPIC_PATH) else {**flat, "error": details}
    response = json_response(content, details["code"])
    if response.status_code == 503:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response
