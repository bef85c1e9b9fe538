"""/generate"""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response

from headrace.frontend.completion import Completion
from headrace.frontend.fields import parse
from headrace.frontend.native import GenerateBody, NativeReplies
from headrace.server.respond import GenerationResponse
from headrace.server.wire import frontend_of, read_body

router = APIRouter()


class GenerateReplies(NativeReplies):
    def events(self, completion: Completion) -> Iterable[Any]:
        return [self.reply(completion)]

    def last_events(self, completions: list[Completion]) -> Iterable[Any]:
        return ()


@router.post("/generate")
@router.put("/generate")
async def generate(request: Request) -> Response:
    frontend = frontend_of(request)

    def prepare(raw: Any) -> Response:
        body = parse(GenerateBody, raw)
        replies = GenerateReplies(body, frontend.flags, frontend.text)
        return GenerationResponse(frontend, frontend.validator.jobs(body.requests()), replies)

    return await read_body(request, prepare)
