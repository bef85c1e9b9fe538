"""OpenAI's /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response

from headrace.contract.sampling import Logprob
from headrace.frontend import AsyncEngine
from headrace.frontend.input_processor import refuse_truncation
from headrace.frontend.output_processor import RequestState
from headrace.frontend.protocol.fields import Batch, Count, TokenIds, TopLogprobs
from headrace.frontend.request import GenerationRequest, Logprobs
from headrace.frontend.tokenizer.detokenizer import Detokenizer
from headrace.frontend.tokenizer.tokenizer import Tokenizer
from headrace.server.openai.common import OpenAIRequest, OpenAIResponseBuilder, id_as_token
from headrace.server.request_body import json_route
from headrace.server.streaming import GenerationResponse

DEFAULT_MAX_TOKENS = 16
CONTINUATION_BYTES = range(0x80, 0xC0)  # of UTF-8

router = APIRouter()


class CompletionRequest(OpenAIRequest):
    unsupported = frozenset({"suffix", "prompt_embeds"})

    prompt: str | TokenIds | Batch[str] | Batch[TokenIds]
    max_tokens: Count | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def requests(self) -> list[GenerationRequest]:
        sampling = self.sampling(self.max_tokens, {"max_new_tokens": DEFAULT_MAX_TOKENS})
        logprobs = None if self.logprobs is None else Logprobs(self.logprobs, start=0 if self.echo else -1)
        given: Any = self.prompt
        if isinstance(given, str) or not given or isinstance(given[0], int):
            requests = [self.request(given, "prompt", sampling, logprobs)]
        else:
            requests = [self.request(each, "prompt", sampling, logprobs, f"_{at}") for at, each in enumerate(given)]
        return self.routed([replace(each, add_special_tokens=self.add_special_tokens) for each in requests])


class Offsets:
    """Follows a text, to know where each token stands. One that splits a character stands at that character."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens)
        self._length = 0

    def push(self, token_id: int) -> int:
        raw = b"" if token_id in self._skipped else self._tokenizer.token_bytes(token_id)
        if raw and raw[0] not in CONTINUATION_BYTES:  # a character that is unfinished stays so, before it
            self._length += len(self._detokenizer.flush())
        offset = self._length
        self._length += len(self._detokenizer.push(token_id))
        return offset


class LogprobTable:
    """One choice's logprobs in OpenAI's older layout."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids
        self._output = Offsets(tokenizer, skip_special_tokens)
        self._echoed = 0  # characters
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def extend(self, token_ids: Sequence[int], scores: Sequence[Logprob]) -> None:
        for token_id, score in zip(token_ids, scores, strict=False):
            self._add(token_id, score, self._echoed + self._output.push(token_id))

    def echo(self, prompt: str, token_ids: Sequence[int], scores: Sequence[Logprob]) -> None:
        tracker = Offsets(self._tokenizer, skip_special_tokens=False)
        offsets = [tracker.push(token_id) for token_id in token_ids]
        # The tokenizer may have put a BOS or a space before the prompt, or an EOS after. Those have no width.
        raw = b"".join(map(self._tokenizer.token_bytes, token_ids)).decode(errors="replace")
        before = raw.rfind(prompt) if prompt in raw else max(0, len(raw) - len(prompt))
        for token_id, score, offset in zip(token_ids, [None, *scores], offsets, strict=False):
            self._add(token_id, score, max(0, min(offset - before, len(prompt))))
        self._echoed = len(prompt)

    def take(self) -> dict[str, list[Any]]:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, token_id: int, score: Logprob | None, offset: int) -> None:
        token = self._token_string(token_id)
        if score is None:
            self._rows.append((token, None, None, offset))
            return
        # Two tokens can have the same bytes. The string goes to the one that stands here, or else to the likelier.
        owners = {token: token_id} if token_id in dict(score.top) else {}
        top = {}
        for other, logprob in score.top:
            key = self._token_string(other)
            top[key if owners.setdefault(key, other) == other else id_as_token(other)] = logprob
        self._rows.append((token, score.logprob, top, offset))

    def _token_string(self, token_id: int) -> str:
        """As OpenAI does, which writes out the bytes of a token that splits a character."""
        if self._as_ids:
            return id_as_token(token_id)
        raw = self._tokenizer.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + raw.decode("ascii", "backslashreplace")


class CompletionResponseBuilder(OpenAIResponseBuilder):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, frontend: AsyncEngine) -> None:
        super().__init__(body, frontend)
        self._body = body
        self._bundle = frontend.bundle
        self._tables: dict[int, LogprobTable] = {}
        # With no tokenizer there is no text, and the ids are all that there is to give.
        self._with_ids = body.return_token_ids or not frontend.bundle.has_tokenizer
        if body.echo or body.logprobs is not None:
            frontend.bundle.tokenizer("echo" if body.echo else "logprobs")

    def whole_choice(self, completion: RequestState) -> dict[str, Any]:
        return self._choice(completion, first=True)

    def chunk_choices(self, completion: RequestState, first: bool) -> list[dict[str, Any]]:
        return [self._choice(completion, first)]

    def _choice(self, completion: RequestState, first: bool) -> dict[str, Any]:
        delta = completion.take()
        prompt_ids = completion.prompt
        echoed = self._prompt_text(completion) if first and self._body.echo else None
        choice: dict[str, Any] = {"text": (echoed or "") + delta.text}
        if self._body.logprobs is not None:
            if first:
                tokenizer, as_ids = self._bundle.tokenizer("logprobs"), self._body.return_tokens_as_token_ids
                self._tables[completion.index] = LogprobTable(tokenizer, self._body.skip_special_tokens, as_ids)
            table = self._tables[completion.index]
            if echoed is not None:
                table.echo(echoed, prompt_ids, completion.extras.prompt_logprobs)
            table.extend(delta.token_ids, delta.logprobs)
            choice["logprobs"] = table.take()
        if self._with_ids:
            choice["token_ids"] = delta.token_ids
        if first and self._body.return_token_ids:
            choice["prompt_token_ids"] = prompt_ids
        return choice

    def _prompt_text(self, completion: RequestState) -> str:
        prompt = completion.request.prompt
        return prompt if isinstance(prompt, str) else self._bundle.tokenizer("echo").decode(completion.prompt)


@router.post("/v1/completions")
@json_route(CompletionRequest)
def complete(frontend: AsyncEngine, body: CompletionRequest) -> Response:
    children = frontend.input_processor.process_inputs(body.requests())
    refuse_truncation([child.prompt for child in children], body.truncate_prompt_tokens)
    return GenerationResponse(frontend, children, CompletionResponseBuilder(body, frontend))
