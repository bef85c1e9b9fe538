"""JSON responses, and error responses in the formats of OpenAI, SGLang and Anthropic."""

from typing import Any

import msgspec
from fastapi import Request, Response

from headrace.errors import RequestError
from headrace.frontend import AsyncEngine

MAX_BODY_BYTES = 64 << 20
ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}
RETRY_SECONDS = 1
ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


def frontend_of(request: Request) -> AsyncEngine:
    frontend: AsyncEngine = request.app.state.frontend
    return frontend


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
