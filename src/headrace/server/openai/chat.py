"""OpenAI's /v1/chat/completions."""

import uuid
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from headrace.errors import RequestError
from headrace.frontend import AsyncEngine, TokenizerBundle
from headrace.frontend.input_processor import refuse_truncation
from headrace.frontend.output_processor import OutputDelta, RequestState
from headrace.frontend.parsers import CallArguments, CallStart, Content, Event, Reasoning
from headrace.frontend.protocol.chat import Conversation
from headrace.frontend.protocol.fields import TILING_FIELDS, Count, Many, TokenIds, TopLogprobs
from headrace.frontend.protocol.generate import GenerateRequest
from headrace.frontend.protocol.generate_output import GenerateOutputBuilder
from headrace.frontend.request import GenerationRequest, Logprobs
from headrace.server.openai.common import OpenAIRequest, OpenAIResponseBuilder, logprob_entry
from headrace.server.request_body import json_route
from headrace.server.streaming import GenerationResponse

router = APIRouter()


class TemplateFields(Conversation):
    """What chats and /tokenize share."""

    unsupported = TILING_FIELDS | {"functions", "task", "documents", "chat_template"}
    accepts_only = MappingProxyType({"function_call": ("none", "auto")})


class ChatCompletionRequest(OpenAIRequest, TemplateFields):
    unsupported = frozenset({
        "audio", "moderation", "doc_split_options", "return_input_ids_in_sglext", "return_output_ids_in_sglext",
        "return_sampling_mask", "return_flat_raw_sampling_mask", "return_flat_raw_output_top_logprobs",
        "require_reasoning",
        # vLLM's
        "echo", "add_special_tokens", "return_prompt_text",
    })  # fmt: skip
    accepts_only = MappingProxyType({"web_search_options": ()})

    input_ids: TokenIds | None = None  # bypasses the template
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stream_reasoning: bool = True
    include_reasoning: bool = True
    modalities: Many[Literal["text"]] = Field(default_factory=list)
    return_prompt_token_ids: bool = False
    return_meta_info: bool = False

    def chat_request(self, bundle: TokenizerBundle) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        if self.return_meta_info and self.stream:
            raise RequestError("return_meta_info cannot be streamed.")
        budget = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        sampling = self.sampling(budget, bundle.chat_defaults | {"max_new_tokens": None})
        if sampling.max_thinking_tokens is None and self.thinking_budget is not None:
            sampling = sampling.model_copy(update={"max_thinking_tokens": self.thinking_budget})
        logprobs = Logprobs(self.top_logprobs) if self.logprobs else None
        (token_ids, media), output = bundle.chat().prepare(self, self.input_ids, sampling.constraints)
        refuse_truncation([token_ids], self.truncate_prompt_tokens)
        field = "messages" if self.input_ids is None else "input_ids"
        [request] = self.routed([self.request(token_ids, field, sampling, logprobs)])
        return replace(request, chat=output, media=media)


class Deltas:
    """Formats one choice's events as OpenAI's deltas."""

    def __init__(self, stream_reasoning: bool) -> None:
        self._stream_reasoning = stream_reasoning
        self._buffered_reasoning: list[str] = []
        self._calls = 0

    def of(self, events: list[Event], finished: bool) -> list[dict[str, Any]]:
        deltas: list[dict[str, Any]] = []
        for event in events:
            if isinstance(event, Reasoning) and not self._stream_reasoning:
                self._buffered_reasoning.append(event.text)
            else:
                if self._buffered_reasoning:
                    deltas += self._release()
                deltas.append(self._delta(event))
        return [*deltas, *self._release()] if finished else deltas

    def _release(self) -> list[dict[str, Any]]:
        held, self._buffered_reasoning = self._buffered_reasoning, []
        return [self._delta(Reasoning("".join(held)))] if held else []

    def _delta(self, event: Event) -> dict[str, Any]:
        match event:
            case Content(text):
                return {"content": text, "reasoning_content": None}
            case Reasoning(text):
                return {"content": None, "reasoning_content": text}
            case CallStart(name):
                self._calls += 1
                call = _new_call(self._calls - 1, name)
            case CallArguments(text):
                call = {"index": self._calls - 1, "function": {"arguments": text}}
        return {"content": None, "reasoning_content": None, "tool_calls": [call]}


def _new_call(index: int, name: str) -> dict[str, Any]:
    function = {"name": name, "arguments": ""}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "index": index, "type": "function", "function": function}


def _message(events: list[Event]) -> dict[str, Any]:
    calls: list[dict[str, Any]] = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append(_new_call(len(calls), event.name))
        elif isinstance(event, CallArguments):
            calls[-1]["function"]["arguments"] += event.text
    content = "".join(event.text for event in events if isinstance(event, Content))
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    return {
        "role": "assistant",
        "content": content or (None if calls else ""),
        "reasoning_content": reasoning or None,
        "tool_calls": calls or None,
    }


class ChatResponseBuilder(OpenAIResponseBuilder):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatCompletionRequest, frontend: AsyncEngine) -> None:
        super().__init__(body, frontend)
        self._body = body
        self._frontend = frontend
        self._tokenizer = frontend.bundle.tokenizer("Chat")
        self._deltas: dict[int, Deltas] = {}

    def whole_choice(self, completion: RequestState) -> dict[str, Any]:
        output = completion.take()
        choice = {
            "message": _message(self._shown(output)),
            **self._about_prompt(completion),
            **self._about_tokens(output),
        }
        if self._body.return_meta_info:
            native = GenerateOutputBuilder(GenerateRequest(text=""), self._frontend.flags, self._frontend.bundle)
            choice["meta_info"] = native.reply_with(completion, output)["meta_info"]
        return choice

    def chunk_choices(self, completion: RequestState, first: bool) -> list[dict[str, Any]]:
        output = completion.take()
        choices: list[dict[str, Any]] = []
        if first:
            self._deltas[completion.index] = Deltas(self._body.stream_reasoning)
            opening = {"role": "assistant", "content": "", "reasoning_content": None}
            choices.append({"delta": opening, **self._about_prompt(completion)})
        finished = completion.finish is not None
        choices += [{"delta": delta} for delta in self._deltas[completion.index].of(self._shown(output), finished)]
        about_tokens = self._about_tokens(output)
        if finished or (about_tokens and not choices):
            choices.append({"delta": {"content": None, "reasoning_content": None}})
        if about_tokens:
            choices[-1] |= about_tokens
        return choices

    def _shown(self, output: OutputDelta) -> list[Event]:
        return [event for event in output.events if self._body.include_reasoning or not isinstance(event, Reasoning)]

    def _about_prompt(self, completion: RequestState) -> dict[str, Any]:
        wanted = self._body.return_token_ids or self._body.return_prompt_token_ids
        return {"prompt_token_ids": completion.prompt} if wanted else {}

    def _about_tokens(self, output: OutputDelta) -> dict[str, Any]:
        about: dict[str, Any] = {}
        if self._body.logprobs:
            scored, as_ids = zip(output.token_ids, output.logprobs, strict=False), self._body.return_tokens_as_token_ids
            about["logprobs"] = {"content": [logprob_entry(self._tokenizer, *each, as_ids) for each in scored]}
        if self._body.return_token_ids:
            about["response_token_ids"] = output.token_ids
        return about


@router.post("/v1/chat/completions")
@json_route(ChatCompletionRequest)
def chat(frontend: AsyncEngine, body: ChatCompletionRequest) -> Response:
    children = frontend.input_processor.process_inputs([body.chat_request(frontend.bundle)])
    return GenerationResponse(frontend, children, ChatResponseBuilder(body, frontend))
