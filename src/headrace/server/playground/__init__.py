"""The playground at `/`. It is a client like any other: static files that call the public routes."""

from pathlib import Path
from types import MappingProxyType

from fastapi import APIRouter, Response

from headrace.errors import RequestError

# Python's own table of types depends on the host, and a browser runs no module that has the wrong one.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = MappingProxyType(
    {path.name: path for path in (Path(__file__).parent / "static").iterdir() if path.suffix in MEDIA_TYPES}
)
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",  # so no field, and least of all the key, can end up in a URL
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next line: the browser refuses to parse a string as markup
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return file("index.html")


@router.get("/playground/{name}")
def file(name: str) -> Response:
    if (path := FILES.get(name)) is None:
        raise RequestError(f"The playground has no file {name}.", 404)
    return Response(path.read_bytes(), media_type=MEDIA_TYPES[path.suffix], headers=HEADERS)
