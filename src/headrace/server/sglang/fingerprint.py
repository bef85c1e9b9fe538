"""/weights_fingerprint, from which a router tells whether a server missed a weight update.

It takes the same API key as the updates do.
"""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from headrace.server.errors import frontend_of, json_response

FINGERPRINT_PATH = "/weights_fingerprint"

router = APIRouter(include_in_schema=False)


class Fingerprint(Struct):
    age: float  # seconds since the weights were loaded or updated. Nodes' clocks need not agree
    is_updated: bool  # since the start
    names: dict[str, Any]


@router.get(FINGERPRINT_PATH)
async def fingerprint(request: Request) -> Response:
    frontend = frontend_of(request)
    names = {
        "model_path": frontend.control.model_path,
        "weight_version": frontend.weight_version,
        "adapters": sorted(frontend.adapters.paths),
        "state": "paused" if frontend.paused else "running",
    }
    age = time.monotonic() - frontend.control.weights_loaded_at
    return json_response(Fingerprint(age, frontend.control.weights_are_updated, names))
