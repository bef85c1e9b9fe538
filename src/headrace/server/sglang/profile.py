"""The profiler's routes. As SGLang's, they take GET as well, and answer in plain text."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from headrace.frontend import AsyncEngine
from headrace.frontend.protocol.profile import StartProfile, StopProfile
from headrace.server.request_body import json_route

router = APIRouter()


@router.get("/start_profile")
@router.post("/start_profile")
@json_route(StartProfile)
async def start_profile(frontend: AsyncEngine, body: StartProfile) -> Response:
    return PlainTextResponse((await body.execute(frontend))["message"] + "\n")


@router.get("/stop_profile")
@router.post("/stop_profile")
@json_route(StopProfile)
async def stop_profile(frontend: AsyncEngine, body: StopProfile) -> Response:
    return PlainTextResponse((await body.execute(frontend))["message"] + "\n")
