"""`ProxyRequest`: a client's request as the router forwards it. Its body is not validated, nor its values rewritten."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from starlette.requests import Request

from headrace.errors import RequestError
from headrace.server.auth import is_public

# About one connection or one encoding of the body, and so not to be passed on in either direction.
HOP_BY_HOP_HEADERS = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "proxy-authorization"}
    | {"host", "expect", "content-length", "accept-encoding", "date", "server"}
)
KEY_HEADERS = ("authorization", "x-api-key")
# Of all routes, in the order in which they come to bear on the prefix cache.
PREFIX_FIELDS = (
    *("cache_salt", "extra_key", "model", "lora_path", "tools", "system", "instructions", "image_data", "audio_data"),
    *("messages", "input", "prompt", "text", "input_ids", "query"),
)
BATCH_FIELDS = ("prompt", "text", "input_ids")
BATCH = re.compile(rb'\[\s*["\[]')  # a list of strings or of lists, and not one of ids

Value = TypeVar("Value")


@dataclass(frozen=True)
class ProxyRequest:
    method: str
    path: str
    target: str  # the path and query, as they were encoded
    headers: list[tuple[str, str]]
    body: bytes = b""

    @classmethod
    def of(cls, request: Request) -> "ProxyRequest":
        """The body is left empty, to be read once the key has been checked."""
        path, query = request.scope["raw_path"].decode("latin-1"), request.scope["query_string"].decode("latin-1")
        if not path.startswith("/"):
            raise RequestError(f"Not Found: {request.method} {path}", 404)
        headers = [(name, value) for name, value in request.headers.items() if name not in HOP_BY_HOP_HEADERS]
        if "x-forwarded-host" not in request.headers:  # by which a worker knows the playground from another site
            headers.append(("x-forwarded-host", request.headers.get("host", "")))
        target = f"{path}?{query}" if query else path
        return cls(request.method, request.scope["path"], target, headers)

    @property
    def is_public(self) -> bool:
        return is_public(self.method, self.path)

    @property
    def key_headers(self) -> list[tuple[str, str]]:
        return [(name, value) for name, value in self.headers if name in KEY_HEADERS]

    @cached_property
    def fields(self) -> dict[str, Raw]:
        """There are none if the body is no JSON object. The worker will say what is wrong with it."""
        try:
            return msgspec.json.decode(self.body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Raw])
        except (ValueError, RecursionError):
            return {}

    @property
    def prompt(self) -> bytes:
        """The fields' own JSON. A conversation's next turn begins with the same bytes, so no tokenizer is needed."""
        return b"".join(self.fields[name] for name in PREFIX_FIELDS if name in self.fields)

    @cached_property
    def batch_size(self) -> int | None:
        for name in BATCH_FIELDS:
            if name in self.fields and BATCH.match(self.fields[name]):
                return len(msgspec.json.decode(self.fields[name], type=list[Raw]))
        return None

    def value(self, name: str, kind: type[Value]) -> Value | None:
        with suppress(KeyError, msgspec.DecodeError):
            return msgspec.json.decode(self.fields[name], type=kind)
        return None

    def with_fields(self, **changes: Any) -> "ProxyRequest":
        return replace(self, body=msgspec.json.encode(self.fields | changes))

    def get(self, path: str) -> "ProxyRequest":
        """A GET of the router's own, with this client's key."""
        return ProxyRequest("GET", path, path, self.headers)
