"""Builds OpenAI's /v1/responses response and its stream events."""

import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from headrace.frontend.output_processor import RequestState
from headrace.frontend.tokenizer.tokenizer import Tokenizer
from headrace.server.agents import encrypted_content
from headrace.server.agents.blocks import BlockResponseBuilder, ContentBlock, Json, arguments_of
from headrace.server.agents.responses_request import ResponsesRequest
from headrace.server.agents.responses_tools import CUSTOM_INPUT, CustomTool, flatten
from headrace.server.errors import describe_error
from headrace.server.openai.common import logprob_entry

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
ECHOED: Mapping[str, Any] = {  # a response repeats these fields of its request, or their defaults
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "prompt_cache_key": None,
    "reasoning": {"effort": None, "summary": None},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "truncation": "disabled",
    "user": None,
}


class ResponsesResponseBuilder(BlockResponseBuilder):
    _completion: RequestState  # from `begun` on

    def __init__(self, body: ResponsesRequest, model: str, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._body = body
        self._tokenizer = tokenizer
        self._offers = {offer.identity().flat_name(): offer for offer in flatten(body.tools)}
        raw = body.given
        self._envelope = {name: default if raw.get(name) is None else raw[name] for name, default in ECHOED.items()}
        self._envelope |= {"object": "response", "created_at": int(time.time()), "model": model, "store": False}
        self._sequence = count()
        self._logprobs: dict[int, list[Json]] = {}  # by block
        self._scored = 0  # the tokens before this one are in `_logprobs`, or are reasoning

    def reply(self, completion: RequestState) -> Json:
        assert completion.finish is not None
        ending: Json = {"usage": _usage(completion)}
        if completion.finish.reason == "stop":
            return self._response("completed") | ending | {"completed_at": int(time.time())}
        reason = "max_output_tokens" if completion.finish.reason == "length" else None
        return self._response("incomplete") | ending | {"incomplete_details": {"reason": reason}}

    def begun(self, completion: RequestState) -> Iterator[Json]:
        self._completion = completion
        yield self._event("response.created", response=self._response("in_progress"))
        yield self._event("response.in_progress", response=self._response("in_progress"))

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._item(block))
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def grown(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._about(block, "reasoning_text.delta", delta=text)
        elif block.kind == "text":
            yield self._about(block, "output_text.delta", delta=text, logprobs=self._new_logprobs(block))
        elif not self._is_custom(block):  # a custom tool's input is still inside a JSON string, so it waits
            yield self._about(block, "function_call_arguments.delta", delta=text)

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._about(block, "reasoning_text.done", text=block.text)
        elif block.kind == "text":
            self._new_logprobs(block)
            yield self._about(block, "output_text.done", text=block.text, logprobs=self._logprobs[block.index])
        elif self._is_custom(block):
            yield self._about(block, "custom_tool_call_input.delta", delta=_custom_input(block))
            yield self._about(block, "custom_tool_call_input.done", input=_custom_input(block))
        else:
            yield self._about(block, "function_call_arguments.done", arguments=block.text)
        if block.kind != "call":
            yield self._about(block, "content_part.done", part=self._part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def ended(self, completion: RequestState) -> Iterator[Json]:
        response = self.reply(completion)
        yield self._event(f"response.{response['status']}", response=response)

    def failed(self, error: Exception) -> Iterator[Json]:
        # OpenAI's client raises only on an event with a nested error, and Codex waits for the failed response.
        details = {"code": "server_error", "message": str(error)}
        yield self._event("error", **details, param=None, error=describe_error(error))
        yield self._event("response.failed", response=self._response("failed") | {"error": details})

    def _event(self, event_type: str, **fields: Any) -> Json:
        return {"type": event_type, "sequence_number": next(self._sequence), **fields}

    def _about(self, block: ContentBlock, what: str, **fields: Any) -> Json:
        part = {} if block.kind == "call" else {"content_index": 0}
        return self._event(f"response.{what}", item_id=_item_id(block), output_index=block.index, **part, **fields)

    def _response(self, status: str) -> Json:
        sampling = self._completion.request.sampling
        return self._envelope | {
            "id": self._completion.rid,
            "status": status,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "output": [self._item(block) for block in self.blocks],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }

    def _item(self, block: ContentBlock) -> Json:
        item: Json = {"id": _item_id(block), "status": block.state}
        if block.kind == "call":
            return item | self._call(block)
        item["content"] = [self._part(block)] if block.fragments else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if block.fragments and "reasoning.encrypted_content" in self._body.include:
            item["encrypted_content"] = encrypted_content.pack(block.text)
        return item | {"type": "reasoning", "summary": []}

    def _part(self, block: ContentBlock) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _call(self, block: ContentBlock) -> Json:
        offer = self._offers.get(block.name)  # a model can call a tool that it was never offered
        call = offer.identity().model_dump(exclude_none=True) if offer else {"name": block.name}
        call["call_id"] = f"call_{block.key}"
        if self._is_custom(block):
            return call | {"type": "custom_tool_call", "input": _custom_input(block)}
        return call | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, call: ContentBlock) -> bool:
        return call.name in self._offers and isinstance(self._offers[call.name].tool, CustomTool)

    def _new_logprobs(self, block: ContentBlock) -> list[Json]:
        """Gives `block` the logprobs that no block has yet, less those of the reasoning and of the stop token."""
        completion = self._completion
        end = len(self.scores) - isinstance(completion.matched, int)
        entries = [
            logprob_entry(self._tokenizer, completion.token_ids[position], self.scores[position])
            for position in range(max(self._scored, completion.reasoning_tokens), end)
        ]
        self._scored = len(self.scores)
        self._logprobs.setdefault(block.index, []).extend(entries)
        return entries


def _item_id(block: ContentBlock) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.key}"


def _custom_input(call: ContentBlock) -> str:
    """If the model did not write the one string that it was asked for, the tool gets whatever it wrote."""
    text = arguments_of(call).get(CUSTOM_INPUT)
    return text if isinstance(text, str) else call.text


def _usage(completion: RequestState) -> Json:
    read, written = len(completion.prompt), len(completion.token_ids)
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": read + written,
    }
