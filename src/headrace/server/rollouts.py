"""The routes of a trainer: weights, pauses and memory."""

from fastapi import APIRouter, Response

from headrace.contract.errors import RequestError
from headrace.frontend import Frontend, rollouts
from headrace.server.bodies import takes
from headrace.server.wire import describe_error, json_response

INSTRUCTIONS: dict[str, type[rollouts.Instruction]] = {
    "/update_weights_from_disk": rollouts.UpdateFromDisk,
    "/update_weights_from_distributed": rollouts.UpdateFromGroup,
    "/init_weights_update_group": rollouts.InitGroup,
    "/destroy_weights_update_group": rollouts.DestroyGroup,
    "/begin_weight_update": rollouts.BeginUpdate,
    "/end_weight_update": rollouts.EndUpdate,
    "/update_weight_version": rollouts.UpdateVersion,
    "/pause_generation": rollouts.PauseGeneration,
    "/continue_generation": rollouts.ContinueGeneration,
    "/release_memory_occupation": rollouts.ReleaseMemory,
    "/resume_memory_occupation": rollouts.ResumeMemory,
}

router = APIRouter()


async def instruct(frontend: Frontend, instruction: rollouts.Instruction) -> Response:
    reply = await instruction.carry_out(frontend)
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


for _path, _kind in INSTRUCTIONS.items():
    router.add_api_route(_path, takes(_kind, _refusal)(instruct), methods=["POST"])
