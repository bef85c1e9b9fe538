"""Authentication: API keys, admin keys and origins. There is one header for a key, so a route takes one or none."""

import hmac
from collections.abc import Collection

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Scope

from headrace.config.server_args import Flags
from headrace.errors import RequestError
from headrace.server.errors import error_response, unauthorized
from headrace.server.hosts import Hosts
from headrace.server.sglang.fingerprint import FINGERPRINT_PATH

HEALTH_PATHS = frozenset({"/health", "/health_generate", "/ready"})
# These take the admin key only if there is one.
OPERATOR_PATHS = frozenset({"/flush_cache", "/abort_request", FINGERPRINT_PATH})
NO_ADMIN_KEY = "This route needs a server that was started with --admin-api-key, or with --allow-admin-without-key."


def is_page(path: str) -> bool:
    """The playground is static files, which need neither a key nor an engine."""
    return path == "/" or path.startswith("/playground/")


def is_public(method: str, path: str) -> bool:
    """These neither do nor tell anything of note, so anyone may ask for them, under any name."""
    return path in HEALTH_PATHS or is_page(path) or method == "OPTIONS"


def refuse_access(scope: Scope, flags: Flags, hosts: Hosts, admin_paths: Collection[str]) -> Response | None:
    path = scope["path"]
    if is_public(scope["method"], path):
        return None
    if path == "/metrics":
        return _refuse_host(scope, hosts, needs_key=False)
    headers = Headers(scope=scope)
    if _is_foreign(headers, flags.allowed_origins):
        return error_response(path, RequestError("A page on another site needs --allowed-origins.", 403))
    key = flags.api_key
    if path in admin_paths or path in OPERATOR_PATHS:
        key = flags.admin_api_key or key
    if key and not _holds(headers, key):
        return unauthorized(path)
    if path in admin_paths and not (flags.admin_api_key or flags.allow_admin_without_key):
        return error_response(path, RequestError(NO_ADMIN_KEY, 403))
    return _refuse_host(scope, hosts, needs_key=bool(key))


def _refuse_host(scope: Scope, hosts: Hosts, needs_key: bool) -> Response | None:
    error = hosts.refusal(scope, needs_key)
    return error_response(scope["path"], error) if error else None


def _is_foreign(headers: Headers, allowed: Collection[str]) -> bool:
    """CORS only keeps a page from reading the reply. Any page could still make a server on loopback do the work."""
    origin = headers.get("origin")
    if "*" in allowed or origin in allowed:
        return False
    if site := headers.get("sec-fetch-site"):  # browsers send it only over HTTPS, or to loopback
        return site in ("cross-site", "same-site")
    return origin is not None and origin.partition("://")[2] not in map(headers.get, ("host", "x-forwarded-host"))


def _holds(headers: Headers, key: str) -> bool:
    """Anthropic's clients send the key in x-api-key, and all others as a bearer token."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers)
