"""SGLang's /generate and /v1/score routes."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Response

from headrace.frontend import AsyncEngine
from headrace.frontend.output_processor import RequestState
from headrace.frontend.pooling.score import ScoreRequest
from headrace.frontend.protocol.generate import GenerateRequest
from headrace.frontend.protocol.generate_output import GenerateOutputBuilder
from headrace.server.request_body import json_route
from headrace.server.streaming import GenerationResponse, ResponseBuilder

router = APIRouter()


class GenerateResponseBuilder(GenerateOutputBuilder, ResponseBuilder):
    def events(self, completion: RequestState) -> Iterable[Any]:
        return [self.reply(completion)]


@router.post("/generate")
@router.put("/generate")
@json_route(GenerateRequest)
def generate(frontend: AsyncEngine, body: GenerateRequest) -> Response:
    builder = GenerateResponseBuilder(body, frontend.flags, frontend.bundle)
    return GenerationResponse(frontend, frontend.input_processor.process_inputs(body.requests()), builder)


class ScoreResponseBuilder(ResponseBuilder):
    def __init__(self, body: ScoreRequest, frontend: AsyncEngine) -> None:
        self._scoring = body
        self._frontend = frontend
        self._model = body.model or frontend.model_name

    def whole(self, completions: list[RequestState]) -> dict[str, Any]:
        scores, tokens = self._scoring.result(self._frontend, completions)
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        return {"object": "scoring", "model": self._model, "scores": scores, "usage": usage}


@router.post("/v1/score")
@json_route(ScoreRequest)
def score(frontend: AsyncEngine, body: ScoreRequest) -> Response:
    return GenerationResponse(
        frontend, body.child_requests(frontend, bounded=True), ScoreResponseBuilder(body, frontend)
    )
