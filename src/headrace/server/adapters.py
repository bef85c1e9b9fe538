"""Loading and unloading adapters while serving."""

from fastapi import APIRouter, Request, Response

from headrace.frontend import Frontend
from headrace.frontend.adapters import AdapterResult, LoadBody, UnloadBody
from headrace.server.bodies import takes
from headrace.server.wire import frontend_of, json_response

router = APIRouter()


async def change_adapters(frontend: Frontend, body: UnloadBody) -> Response:
    result = await frontend.adapters.change(body)
    return json_response(result._asdict(), 200 if result.success else 400)


router.add_api_route("/load_lora_adapter", takes(LoadBody)(change_adapters), methods=["POST"])
router.add_api_route("/unload_lora_adapter", takes(UnloadBody)(change_adapters), methods=["POST"])


@router.post("/load_lora_adapter_from_tensors")
async def refuse_pickles(request: Request) -> Response:
    reason = "This route takes pickles, which can run any code. Save the adapter, and use /load_lora_adapter."
    return json_response(AdapterResult(False, reason, frontend_of(request).adapters.paths)._asdict(), 400)
