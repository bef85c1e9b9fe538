"""Builds the FastAPI app: its routers, middleware and error handlers."""

import os
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.errors import EngineError, RequestError
from headrace.frontend import AsyncEngine
from headrace.server import agents, metrics, playground
from headrace.server.auth import is_page, refuse_access
from headrace.server.body_budget import BodyBudget
from headrace.server.errors import error_response
from headrace.server.hosts import Hosts
from headrace.server.openai import chat, completions, embeddings
from headrace.server.openapi import serve_spec
from headrace.server.sglang import control, fingerprint, generate, loads, management
from headrace.version import __version__

ADMIN_PATHS = frozenset(each.path for each in control.router.routes if isinstance(each, APIRoute))
MEDIA_THREADS = 256  # so many, since one may spend its time waiting for a slow URL
LARGE_BODY_THREADS = min(8, max(2, (os.cpu_count() or 1) // 2))  # few, since parsing takes many times a body's size


class AuthMiddleware:
    """Checks the API key, and rejects requests while the engine is starting or after it has died."""

    def __init__(self, app: ASGIApp, frontend: AsyncEngine) -> None:
        self._app = app
        self._frontend = frontend
        flags = frontend.flags
        self._hosts = Hosts(flags.host, flags.allowed_hosts, flags.allowed_origins, bool(flags.ssl_certfile))
        self._budget = BodyBudget(flags.max_buffered_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        with self._budget.reserve(scope):
            await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        if refusal := refuse_access(scope, self._frontend.flags, self._hosts, ADMIN_PATHS):
            return refusal
        if is_page(scope["path"]):
            return None
        if self._frontend.failure is not None:
            return error_response(scope["path"], EngineError(self._frontend.failure))
        if not self._frontend.ready:
            return error_response(scope["path"], RequestError("The server is starting.", 503))
        return None


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The client has left.", 499)
    return error_response(request.url.path, error)


def create_app(frontend: AsyncEngine) -> FastAPI:
    app = FastAPI(title="Headrace", version=__version__, openapi_url=None)
    app.state.frontend = frontend
    app.state.media_threads = ThreadPoolExecutor(MEDIA_THREADS, "headrace-media")
    app.state.large_body_threads = ThreadPoolExecutor(LARGE_BODY_THREADS, "headrace-bodies")
    app.add_middleware(AuthMiddleware, frontend)
    if frontend.flags.enable_metrics:
        app.add_middleware(metrics.HttpMetricsMiddleware, frontend.metrics)
    if origins := frontend.flags.allowed_origins:  # outermost, so that a page can read a refusal too
        app.add_middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["Retry-After"])
    for kind in (RequestError, EngineError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _handle)
    modules = (chat, completions, agents, generate, embeddings, management, loads, metrics, fingerprint, playground)
    for router in (routers := [*(each.router for each in modules), control.router]):
        app.include_router(router)
    serve_spec(app, routers)
    return app
