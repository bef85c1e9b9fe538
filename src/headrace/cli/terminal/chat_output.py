"""Streams one reply to the terminal. Only the answer goes to standard output, so that it can be piped on."""

import sys
import time
from typing import Any

from rich.console import Console

from headrace.client.endpoint import UNAVAILABLE, Endpoint
from headrace.client.printable import printable
from headrace.client.stream import Chunk, Usage, stream_completion
from headrace.errors import EngineError, RequestError


class Reply:
    """It keeps what has come, also if the stream is interrupted."""

    def __init__(self, console: Console) -> None:
        self.content = ""
        self.reasoning = ""
        self._console = console
        self._finish_reason: str | None = None
        self._usage: Usage | None = None
        self._asked = time.monotonic()
        self._first_text: float | None = None

    async def stream(self, endpoint: Endpoint, body: dict[str, Any]) -> None:
        body = body | {"stream_options": {"include_usage": True}}
        try:
            async with endpoint.session() as session:
                await stream_completion(endpoint, session, "/v1/chat/completions", body, self._update)
        finally:
            self._end_line()
        if failure := endpoint.failure():
            raise EngineError(failure)
        if self._finish_reason is None:
            raise RequestError(f"{endpoint.url} ended the reply before it was complete.", UNAVAILABLE)
        if self._finish_reason == "abort":
            raise RequestError("The server aborted the reply.", UNAVAILABLE)

    def summary(self) -> str:
        sentences = []
        if self._usage and self._first_text:
            tokens, wait = self._usage.completion_tokens, self._first_text - self._asked
            rate = f", then {(tokens - 1) / (time.monotonic() - self._first_text):.0f} a second" if tokens > 1 else ""
            sentences.append(f"{self._usage.prompt_tokens} tokens in, {tokens} out: the first in {wait:.2f} s{rate}.")
        if self._finish_reason == "length":
            sentences.append("It was cut off by --max-tokens or the end of the context.")
        return " ".join(sentences)

    def _update(self, chunk: Chunk) -> None:
        self._usage = chunk.usage or self._usage
        for choice in chunk.choices:
            self._finish_reason = choice.finish_reason or self._finish_reason
            if text := choice.delta.reasoning_content:
                self.reasoning += text
                self._console.out(printable(text), style="dim", end="")
            if text := choice.delta.content:
                if not self.content:
                    self._end_line()
                self.content += text
                print(printable(text), end="", flush=True)
            if self._first_text is None and (self.reasoning or self.content):
                self._first_text = time.monotonic()

    def _end_line(self) -> None:
        if (text := self.content or self.reasoning) and not text.endswith("\n"):
            print(file=sys.stdout if self.content else sys.stderr, flush=True)
