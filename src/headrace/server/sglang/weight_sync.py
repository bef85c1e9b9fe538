"""The routes for RL trainers: weight updates, pausing, and releasing and resuming memory."""

from fastapi import APIRouter, Response

from headrace.errors import RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.protocol import weight_sync
from headrace.server.errors import describe_error, json_response
from headrace.server.request_body import json_route

ROUTES: dict[str, type[weight_sync.AdminRequest]] = {
    "/update_weights_from_disk": weight_sync.UpdateFromDisk,
    "/update_weights_from_distributed": weight_sync.UpdateFromGroup,
    "/init_weights_update_group": weight_sync.InitGroup,
    "/destroy_weights_update_group": weight_sync.DestroyGroup,
    "/begin_weight_update": weight_sync.BeginUpdate,
    "/end_weight_update": weight_sync.EndUpdate,
    "/update_weight_version": weight_sync.UpdateVersion,
    "/pause_generation": weight_sync.PauseGeneration,
    "/continue_generation": weight_sync.ContinueGeneration,
    "/release_memory_occupation": weight_sync.ReleaseMemory,
    "/resume_memory_occupation": weight_sync.ResumeMemory,
}

router = APIRouter()


async def instruct(frontend: AsyncEngine, body: weight_sync.AdminRequest) -> Response:
    reply = await body.execute(frontend)
    return json_response({"success": True, **reply} if reply else None)


@router.post("/update_weights_from_tensor")
@router.post("/update_weights_from_ipc")
async def refuse_pickles() -> Response:
    return _refusal(
        RequestError(
            "This route takes pickles, which can run any code. Use /update_weights_from_distributed or "
            "/update_weights_from_disk, or Engine.update_weights_from_tensor in the trainer's process."
        )
    )


def _refusal(error: RequestError) -> Response:
    return json_response({"success": False, "message": str(error), "error": describe_error(error)}, error.status)


for _path, _kind in ROUTES.items():
    router.add_api_route(_path, json_route(_kind, _refusal)(instruct), methods=["POST"])
