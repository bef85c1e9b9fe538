import hmac
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.contract.errors import EngineError, RequestError
from headrace.contract.version import __version__
from headrace.frontend import Frontend
from headrace.server import agents, chat, completions, management, metrics, native, pooling
from headrace.server.wire import error_response, unauthorized

OPEN_PATHS = frozenset({"/health", "/health_generate", "/ready", "/metrics"})
MEDIA_THREADS = 256  # so many, since one may spend its time waiting for a slow URL


class Guard:
    """Demands the API key, and turns everything away while the engine is starting or after it has died."""

    def __init__(self, app: ASGIApp, frontend: Frontend) -> None:
        self._app = app
        self._frontend = frontend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        key = self._frontend.flags.api_key
        is_open = scope["path"] in OPEN_PATHS or scope["method"] == "OPTIONS"
        if key and not is_open and not _holds(Headers(scope=scope), key):
            return unauthorized(scope["path"])
        if self._frontend.failure is not None:
            return error_response(scope["path"], EngineError(self._frontend.failure))
        if not self._frontend.ready:
            return error_response(scope["path"], RequestError("The server is starting.", 503))
        return None


def _holds(headers: Headers, key: str) -> bool:
    """Anthropic's clients send the key in x-api-key, and all others as a bearer token."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers)


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The client has left.", 499)
    return error_response(request.url.path, error)


def create_app(frontend: Frontend) -> FastAPI:
    app = FastAPI(title="Headrace", version=__version__, docs_url=None, redoc_url=None)
    app.state.frontend = frontend
    app.state.media_threads = ThreadPoolExecutor(MEDIA_THREADS, "headrace-media")
    app.add_middleware(Guard, frontend)
    for kind in (RequestError, EngineError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _handle)
    for routes in (chat, completions, agents, native, pooling, management, metrics):
        app.include_router(routes.router)
    return app
