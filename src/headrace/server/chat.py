"""/v1/chat/completions"""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from headrace.contract.errors import RequestError
from headrace.frontend import Frontend, ModelText
from headrace.frontend.chat import Message
from headrace.frontend.completion import Completion, Piece
from headrace.frontend.fields import Count, TopLogprobs, parse
from headrace.frontend.request import GenerationRequest, Logprobs
from headrace.server.openai import OpenAIBody, OpenAIReplies
from headrace.server.respond import GenerationResponse
from headrace.server.wire import frontend_of, read_body

router = APIRouter()


class ChatBody(OpenAIBody):
    unsupported = OpenAIBody.unsupported | {
        "tools", "functions", "function_call", "reasoning_effort", "continue_final_message", "return_meta_info",
        "audio", "prediction", "web_search_options",
    }  # fmt: skip

    messages: list[Message] = Field(default_factory=list)
    input_ids: list[int] | None = None  # bypasses the template
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Literal["none", "auto"] = "none"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    return_prompt_token_ids: bool = False

    def chat_request(self, text: ModelText) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        budget = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        sampling = self.sampling(budget, text.chat_defaults)
        logprobs = Logprobs(self.top_logprobs) if self.logprobs else None
        if self.input_ids is not None:
            return self.request(self.input_ids, "input_ids", sampling, logprobs)
        if not self.messages:
            raise RequestError("messages must hold at least one message.")
        return self.request(text.encode_chat(self.messages, self.chat_template_kwargs), "messages", sampling, logprobs)


class ChatReplies(OpenAIReplies):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, frontend: Frontend) -> None:
        super().__init__(body, frontend)
        self._body = body
        self._tokenizer = frontend.text.tokenizer("Chat")

    def whole_choice(self, completion: Completion) -> dict[str, Any]:
        piece = completion.take()
        message = {"role": "assistant", "content": piece.text, "reasoning_content": None, "tool_calls": None}
        return {"message": message, **self._about_prompt(completion), **self._about_tokens(piece)}

    def chunk_choices(self, completion: Completion, first: bool) -> list[dict[str, Any]]:
        piece = completion.take()
        choices: list[dict[str, Any]] = []
        if first:
            opening = {"role": "assistant", "content": "", "reasoning_content": None}
            choices.append({"delta": opening, **self._about_prompt(completion)})
        about_tokens = self._about_tokens(piece)
        if piece.text or about_tokens:
            choices.append({"delta": {"content": piece.text, "reasoning_content": None}, **about_tokens})
        if completion.finish:
            choices.append({"delta": {"content": None, "reasoning_content": None}})
        return choices

    def _about_prompt(self, completion: Completion) -> dict[str, Any]:
        wanted = self._body.return_token_ids or self._body.return_prompt_token_ids
        return {"prompt_token_ids": completion.submit.prompt} if wanted else {}

    def _about_tokens(self, piece: Piece) -> dict[str, Any]:
        about: dict[str, Any] = {}
        if self._body.logprobs:
            content = [
                self._entry(token_id, score.logprob) | {"top_logprobs": [self._entry(*each) for each in score.top]}
                for token_id, score in zip(piece.token_ids, piece.scores, strict=False)
            ]
            about["logprobs"] = {"content": content}
        if self._body.return_token_ids:
            about["response_token_ids"] = piece.token_ids
        return about

    def _entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        spelled = self._tokenizer.token_bytes(token_id)
        return {"token": spelled.decode(errors="replace"), "bytes": list(spelled), "logprob": logprob}


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    frontend = frontend_of(request)

    def prepare(raw: Any) -> Response:
        body = parse(ChatBody, raw)
        jobs = frontend.validator.jobs([body.chat_request(frontend.text)])
        return GenerationResponse(frontend, jobs, ChatReplies(body, frontend))

    return await read_body(request, prepare)
