"""/v1/responses, /v1/messages and /v1/messages/count_tokens"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from headrace.errors import RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.lora_registry import LoRAChoice
from headrace.frontend.request import GenerationRequest
from headrace.server.agents.anthropic_request import CountTokensRequest, MessagesRequest
from headrace.server.agents.anthropic_response import MessagesResponseBuilder
from headrace.server.agents.blocks import BlockResponseBuilder
from headrace.server.agents.request import AgentRequest
from headrace.server.agents.responses_request import ResponsesRequest
from headrace.server.agents.responses_response import ResponsesResponseBuilder
from headrace.server.errors import json_response
from headrace.server.request_body import json_route
from headrace.server.sse import named_event
from headrace.server.streaming import GenerationResponse

TOO_LONG = "prompt is too long"  # on reading this, Claude Code compacts its conversation and tries again

router = APIRouter()


class AgentResponse(GenerationResponse):
    """In these streams each event is named after its type, and nothing follows the last."""

    terminator = b""
    frame = staticmethod(named_event)

    def __init__(
        self, frontend: AsyncEngine, body: AgentRequest, request: GenerationRequest, builder: BlockResponseBuilder
    ) -> None:
        super().__init__(frontend, frontend.input_processor.process_inputs([request]), builder)
        self._renaming_fields_in_errors = body.renaming_fields_in_errors
        self._failed = builder.failed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._renaming_fields_in_errors():  # a schema is refused only once the engine has tried to compile it
            await super().__call__(scope, receive, send)

    def failure_events(self, error: Exception) -> Iterable[Any]:
        return self._failed(error)


@router.post("/v1/responses")
@json_route(ResponsesRequest)
def responses(frontend: AsyncEngine, body: ResponsesRequest) -> Response:
    with body.renaming_fields_in_errors():
        chat = body.as_chat()
        builder = ResponsesResponseBuilder(body, chat.model or frontend.model_name, frontend.bundle.tokenizer("input"))
        return AgentResponse(frontend, body, chat.chat_request(frontend.bundle), builder)


@router.post("/v1/messages")
@json_route(MessagesRequest)
def messages(frontend: AsyncEngine, body: MessagesRequest) -> Response:
    with body.renaming_fields_in_errors():
        chat = body.as_chat()
        try:
            request = chat.chat_request(frontend.bundle)
        except RequestError as error:
            if "maximum context length" not in str(error):
                raise
            raise RequestError(f"{TOO_LONG}. {error}") from None  # it was refused before all of it was tokenised
        fitted = _within_context(request, body.max_tokens, frontend)
        return AgentResponse(frontend, body, fitted, MessagesResponseBuilder(body, chat.model or frontend.model_name))


@router.post("/v1/messages/count_tokens")
@json_route(CountTokensRequest)
def count_tokens(frontend: AsyncEngine, body: CountTokensRequest) -> Response:
    with body.renaming_fields_in_errors():
        conversation, chat = body.as_chat(), frontend.bundle.chat()
        frontend.adapters.resolve(LoRAChoice(conversation.lora_path, conversation.model))  # or it is not served
        prompt = chat.encode(chat.render(conversation), conversation.attachments())
        return json_response({"input_tokens": len(prompt.token_ids)})


def _within_context(request: GenerationRequest, max_tokens: int, frontend: AsyncEngine) -> GenerationRequest:
    """Anthropic's max_tokens is mandatory, so agents send a huge one. It is a ceiling, and need not fit."""
    length, limit = len(request.prompt), frontend.engine.context_length
    if length + max_tokens <= limit:
        return request
    if length >= limit and not frontend.flags.allow_auto_truncate:
        raise RequestError(
            f"{TOO_LONG}: {length} tokens > {limit - 1} maximum. This model's maximum context length is {limit} tokens."
        )
    return replace(request, sampling=request.sampling.model_copy(update={"max_new_tokens": None}))
