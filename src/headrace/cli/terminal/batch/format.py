"""OpenAI's batch file format: the input lines and the output rows."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from headrace.cli.terminal.batch.settings import Settings
from headrace.config.text_file import UNREADABLE

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
ID_PREFIX = "batch_req_"


class BatchRequest(Struct, forbid_unknown_fields=True):
    custom_id: str
    url: str
    body: Raw  # the server gets it as it was written
    method: Literal["POST"] = "POST"


class CustomId(Struct):
    custom_id: str


class StreamField(Struct):
    stream: Any = False


class Line(NamedTuple):
    id: str  # its row's
    number: int
    custom_id: str | None  # None unless it is the first line to have that one
    text: bytes


class Fault(NamedTuple):
    code: str
    message: str


class Response(Struct):
    status_code: int
    request_id: str
    body: Any


class Error(Struct):
    code: str
    message: str
    line: int


class BatchResult(Struct, kw_only=True):
    id: str
    custom_id: str | None
    response: Response | None
    settings: Settings | UnsetType = UNSET  # under which the server gave it
    error: Error | None


def make_row(
    line: Line, response: Response | None, fault: Fault | None, settings: Settings | UnsetType = UNSET
) -> BatchResult:
    error = Error(fault.code, f"Line {line.number}: {fault.message}", line.number) if fault else None
    return BatchResult(id=line.id, custom_id=line.custom_id, response=response, settings=settings, error=error)


def check_line(text: str) -> tuple[str | None, Fault | None]:
    """Its custom_id, if even that much can be read, and why it cannot be sent."""
    custom_id = None
    with suppress(ValueError, RecursionError):
        named = msgspec.json.decode(text.replace(UNREADABLE, "\ufffd"), type=CustomId).custom_id
        custom_id = None if UNREADABLE in text and "\ufffd" in named else named
    return custom_id, _fault(text)


def _fault(text: str) -> Fault | None:
    if UNREADABLE in text:
        return Fault("invalid_encoding", "It has bytes that are not text. Save the file as UTF-8.")
    try:
        msgspec.json.decode(text, type=Raw)
        request = msgspec.json.decode(text, type=BatchRequest)
        if memoryview(request.body)[0] != ord("{"):
            return Fault("invalid_request", "body must be an object.")
        streams = msgspec.json.decode(request.body, type=StreamField).stream
    except msgspec.ValidationError as error:
        return Fault("invalid_request", f"{error}. A request has custom_id, method (POST), url and body.")
    except (msgspec.DecodeError, RecursionError) as error:
        return Fault("invalid_json_line", f"{error}. Each line must be one whole JSON object.")
    if request.url not in ROUTES:
        return Fault("invalid_url", f"url is {request.url!r:.100}, but must be one of {', '.join(ROUTES)}.")
    if streams:
        return Fault("invalid_request", "A batch cannot be streamed. Leave stream out of the body.")
    return None
