"""Builds Anthropic's /v1/messages response and its stream events."""

from collections.abc import Iterator

from headrace.frontend.output_processor import RequestState
from headrace.server.agents import encrypted_content
from headrace.server.agents.anthropic_request import MessagesRequest
from headrace.server.agents.blocks import BlockResponseBuilder, ContentBlock, Json, arguments_of
from headrace.server.errors import anthropic_error

DELTAS = {  # the type of a delta, and the key of its text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesResponseBuilder(BlockResponseBuilder):
    def __init__(self, body: MessagesRequest, model: str) -> None:
        super().__init__()
        self._model = model
        self._max_tokens = body.max_tokens
        self._omit_thinking = body.thinking is not None and body.thinking.display == "omitted"

    def reply(self, completion: RequestState) -> Json:
        content = [self._content(block) for block in self.blocks]
        return self._message(completion) | {"content": content} | self._ending(completion)

    def begun(self, completion: RequestState) -> Iterator[Json]:
        nothing_yet: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._message(completion) | nothing_yet}

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def grown(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if block.kind == "reasoning" and self._omit_thinking:
            yield {"type": "ping"}  # a client gives up on a stream that is silent for minutes
        else:
            yield _delta(block, *DELTAS[block.kind], text)

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, completion: RequestState) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(completion), "usage": _usage(completion)}
        yield {"type": "message_stop"}

    def failed(self, error: Exception) -> Iterator[Json]:
        yield anthropic_error(error)

    def _message(self, completion: RequestState) -> Json:
        identity = {"id": completion.rid, "type": "message", "role": "assistant", "model": self._model}
        return identity | {"usage": _usage(completion)}

    def _content(self, block: ContentBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": arguments_of(block)}
        shown, hidden = ("", block.text) if self._omit_thinking else (block.text, "")
        signature = "" if block.state == "in_progress" else encrypted_content.pack(hidden)
        return {"type": "thinking", "thinking": shown, "signature": signature}

    def _ending(self, completion: RequestState) -> Json:
        assert completion.finish is not None
        if completion.called_tools:
            reason = "tool_use"
        elif completion.finish.reason == "stop":
            reason = "stop_sequence" if isinstance(completion.matched, str) else "end_turn"
        elif completion.finish.reason == "length" and len(completion.token_ids) < self._max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"  # also after an abort: the protocol has no other word for a reply that was cut short
        return {"stop_reason": reason, "stop_sequence": completion.matched if reason == "stop_sequence" else None}


def _delta(block: ContentBlock, delta_type: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, key: text}}


def _usage(completion: RequestState) -> Json:
    """Unlike OpenAI's, the counts of the input do not overlap: clients add them up."""
    return {
        "input_tokens": len(completion.prompt) - completion.cached_tokens,
        "cache_read_input_tokens": completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(completion.token_ids),
        "output_tokens_details": {"thinking_tokens": completion.reasoning_tokens},
    }
