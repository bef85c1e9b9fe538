"""The routes that load and unload LoRA adapters while serving."""

from fastapi import APIRouter, Request, Response

from headrace.frontend import AsyncEngine
from headrace.frontend.lora_registry import LoadLoRARequest, LoRAResult, UnloadLoRARequest
from headrace.server.errors import frontend_of, json_response
from headrace.server.request_body import json_route

router = APIRouter()


async def change_adapters(frontend: AsyncEngine, body: UnloadLoRARequest) -> Response:
    result = await frontend.adapters.change(body)
    return json_response(result._asdict(), 200 if result.success else 400)


router.add_api_route("/load_lora_adapter", json_route(LoadLoRARequest)(change_adapters), methods=["POST"])
router.add_api_route("/unload_lora_adapter", json_route(UnloadLoRARequest)(change_adapters), methods=["POST"])


@router.post("/load_lora_adapter_from_tensors")
async def refuse_pickles(request: Request) -> Response:
    reason = "This route takes pickles, which can run any code. Save the adapter, and use /load_lora_adapter."
    return json_response(LoRAResult(False, reason, frontend_of(request).adapters.paths)._asdict(), 400)
