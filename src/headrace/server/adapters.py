"""Loading and unloading adapters while serving."""

from functools import partial

from fastapi import APIRouter, Request, Response

from headrace.frontend.adapters import AdapterResult, LoadBody, UnloadBody
from headrace.frontend.fields import parse
from headrace.server.wire import frontend_of, json_response, read_body

router = APIRouter()


@router.post("/load_lora_adapter")
async def load_adapter(request: Request) -> Response:
    return await _change(request, LoadBody)


@router.post("/unload_lora_adapter")
async def unload_adapter(request: Request) -> Response:
    return await _change(request, UnloadBody)


@router.post("/load_lora_adapter_from_tensors")
async def refuse_pickles(request: Request) -> Response:
    reason = "This route takes pickles, which can run any code. Save the adapter, and use /load_lora_adapter."
    return json_response(AdapterResult(False, reason, frontend_of(request).adapters.paths)._asdict(), 400)


async def _change(request: Request, kind: type[UnloadBody]) -> Response:
    result = await frontend_of(request).adapters.change(await read_body(request, partial(parse, kind)))
    return json_response(result._asdict(), 200 if result.success else 400)
