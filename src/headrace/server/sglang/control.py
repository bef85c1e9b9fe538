"""The routes of the control calls that change what is served or write files: LoRA, RL training and profiling."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from headrace.contract import control
from headrace.errors import RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.lora_registry import LoRAResult
from headrace.frontend.protocol.control import ControlBody, body_for
from headrace.server.errors import describe_error, frontend_of, json_response
from headrace.server.request_body import json_route

ROUTES: dict[str, type[control.ControlCall[Any]]] = {
    "/update_weights_from_disk": control.UpdateFromDisk,
    "/update_weights_from_distributed": control.UpdateFromGroup,
    "/init_weights_update_group": control.InitGroup,
    "/destroy_weights_update_group": control.DestroyGroup,
    "/begin_weight_update": control.BeginUpdate,
    "/end_weight_update": control.EndUpdate,
    "/update_weight_version": control.UpdateVersion,
    "/pause_generation": control.PauseGeneration,
    "/continue_generation": control.ContinueGeneration,
    "/release_memory_occupation": control.ReleaseMemory,
    "/resume_memory_occupation": control.ResumeMemory,
}

router = APIRouter()


async def change_adapters(frontend: AsyncEngine, body: ControlBody) -> Response:
    result = await frontend.adapters.change(body.call())
    return json_response(result._asdict(), 200 if result.success else 400)


router.post("/load_lora_adapter")(json_route(body_for(control.LoadLoRARequest))(change_adapters))
router.post("/unload_lora_adapter")(json_route(body_for(control.UnloadLoRARequest))(change_adapters))


@router.post("/load_lora_adapter_from_tensors", name="refuse_pickles")
async def refuse_pickled_adapter(request: Request) -> Response:
    reason = "This route takes pickles, which can run any code. Save the adapter, and use /load_lora_adapter."
    return json_response(LoRAResult(False, reason, frontend_of(request).adapters.paths)._asdict(), 400)


@router.post("/update_weights_from_tensor")
@router.post("/update_weights_from_ipc")
async def refuse_pickles() -> Response:
    return _refusal(
        RequestError(
            "This route takes pickles, which can run any code. Use /update_weights_from_distributed or "
            "/update_weights_from_disk, or Engine.update_weights_from_tensor in the trainer's process."
        )
    )


async def instruct(frontend: AsyncEngine, body: ControlBody) -> Response:
    reply = await body.run(frontend.control)
    return json_response({"success": True, **reply} if reply else None)


def _refusal(error: RequestError) -> Response:
    return json_response({"success": False, "message": str(error), "error": describe_error(error)}, error.status)


for _path, _kind in ROUTES.items():
    router.post(_path)(json_route(body_for(_kind), _refusal)(instruct))


# As SGLang's, the profiler's routes take GET as well, and answer in plain text.
@router.get("/start_profile")
@router.post("/start_profile")
@json_route(body_for(control.StartProfile))
async def start_profile(frontend: AsyncEngine, body: ControlBody) -> Response:
    return PlainTextResponse((await body.run(frontend.control))["message"] + "\n")


@router.get("/stop_profile")
@router.post("/stop_profile")
@json_route(body_for(control.StopProfile))
async def stop_profile(frontend: AsyncEngine, body: ControlBody) -> Response:
    return PlainTextResponse((await body.run(frontend.control))["message"] + "\n")
