"""The profiler's routes. As SGLang's, they take GET as well, and answer in plain text."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from headrace.frontend import Frontend
from headrace.frontend.profiles import StartProfile, StopProfile
from headrace.server.bodies import takes

router = APIRouter()


@router.get("/start_profile")
@router.post("/start_profile")
@takes(StartProfile)
async def start_profile(frontend: Frontend, body: StartProfile) -> Response:
    return PlainTextResponse((await body.carry_out(frontend))["message"] + "\n")


@router.get("/stop_profile")
@router.post("/stop_profile")
@takes(StopProfile)
async def stop_profile(frontend: Frontend, body: StopProfile) -> Response:
    return PlainTextResponse((await body.carry_out(frontend))["message"] + "\n")
