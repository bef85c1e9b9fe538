"""/generate and /v1/score"""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Response

from headrace.frontend import Frontend
from headrace.frontend.completion import Completion
from headrace.frontend.native import GenerateBody
from headrace.frontend.replies import NativeReplies
from headrace.frontend.scoring import ScoreBody
from headrace.server.bodies import takes
from headrace.server.respond import GenerationResponse, Replies

router = APIRouter()


class GenerateReplies(NativeReplies, Replies):
    def events(self, completion: Completion) -> Iterable[Any]:
        return [self.reply(completion)]


@router.post("/generate")
@router.put("/generate")
@takes(GenerateBody)
def generate(frontend: Frontend, body: GenerateBody) -> Response:
    replies = GenerateReplies(body, frontend.flags, frontend.text)
    return GenerationResponse(frontend, frontend.validator.jobs(body.requests()), replies)


class ScoreReplies(Replies):
    def __init__(self, body: ScoreBody, frontend: Frontend) -> None:
        self._scoring = body
        self._frontend = frontend
        self._model = body.model or frontend.model_name

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        scores, tokens = self._scoring.result(self._frontend, completions)
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        return {"object": "scoring", "model": self._model, "scores": scores, "usage": usage}


@router.post("/v1/score")
@takes(ScoreBody)
def score(frontend: Frontend, body: ScoreBody) -> Response:
    return GenerationResponse(frontend, body.own_jobs(frontend, bounded=True), ScoreReplies(body, frontend))
