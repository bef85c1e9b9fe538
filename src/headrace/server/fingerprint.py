"""What a router needs to tell whether a server has missed an update. The router has no key, so names are hashed."""

import hashlib
import time

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from headrace.server.wire import frontend_of, json_response

FINGERPRINT_PATH = "/weights_fingerprint"

router = APIRouter(include_in_schema=False)


class Fingerprint(Struct):
    age: float  # seconds since the weights were loaded or updated. Machines' clocks need not agree
    digests: dict[str, str]


@router.get(FINGERPRINT_PATH)
async def fingerprint(request: Request) -> Response:
    frontend = frontend_of(request)
    names = {
        "model_path": frontend.model_path,
        "weight_version": frontend.weight_version,
        "adapters": sorted(frontend.adapters.paths),
    }
    digests = {key: hashlib.sha256(ascii(value).encode()).hexdigest()[:8] for key, value in names.items()}
    return json_response(Fingerprint(time.monotonic() - frontend.weights_loaded_at, digests))
