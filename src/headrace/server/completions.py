"""/v1/completions"""

from collections.abc import Sequence
from typing import Any, Self

from fastapi import APIRouter, Response
from pydantic import model_validator

from headrace.contract.sampling import Score
from headrace.frontend import Frontend
from headrace.frontend.completion import Completion
from headrace.frontend.detokenizer import Detokenizer
from headrace.frontend.fields import Batch, Count, TokenIds, TopLogprobs
from headrace.frontend.request import GenerationRequest, Logprobs
from headrace.frontend.tokenizer import Tokenizer
from headrace.server.bodies import takes
from headrace.server.openai import OpenAIBody, OpenAIReplies
from headrace.server.respond import GenerationResponse

DEFAULT_MAX_TOKENS = 16

router = APIRouter()


class CompletionBody(OpenAIBody):
    unsupported = OpenAIBody.unsupported | {"suffix"}

    prompt: str | TokenIds | Batch[str] | Batch[TokenIds]
    max_tokens: Count | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Count = 1

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of > self.n:
            raise ValueError("best_of above n is not supported. Ask for that many with n and logprobs, and choose")
        return self

    def requests(self) -> list[GenerationRequest]:
        sampling = self.sampling(self.max_tokens, {"max_new_tokens": DEFAULT_MAX_TOKENS})
        logprobs = None if self.logprobs is None else Logprobs(self.logprobs, start=0 if self.echo else -1)
        given: Any = self.prompt
        if isinstance(given, str) or not given or isinstance(given[0], int):
            return self.routed([self.request(given, "prompt", sampling, logprobs)])
        return self.routed(
            [self.request(each, "prompt", sampling, logprobs, f"_{at}") for at, each in enumerate(given)]
        )


class LogprobTable:
    """One choice's logprobs in OpenAI's older layout. It follows the text, to know each token's offset in it."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens)
        self._offset = 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def extend(self, token_ids: Sequence[int], scores: Sequence[Score | None]) -> None:
        spell = self._tokenizer.token_text
        for token_id, score in zip(token_ids, scores, strict=False):
            top: dict[str, float] = {}
            for other, logprob in score.top if score else ():
                top.setdefault(spell(other), logprob)  # two tokens can read alike, and the better must not be lost
            self._rows.append((spell(token_id), score.logprob if score else None, top if score else None, self._offset))
            self._offset += len(self._detokenizer.push(token_id))

    def echo(self, prompt: str, token_ids: Sequence[int], scores: Sequence[Score]) -> None:
        # The tokenizer may have put a BOS or a space before the prompt. Those are not echoed, and take no room.
        follower = Detokenizer(self._tokenizer, skip_special_tokens=False)
        pieces = [follower.push(token_id) for token_id in token_ids]
        offset = min(0, len(prompt) - sum(map(len, pieces)))
        self.extend(token_ids, [None, *scores])
        for index, (token, logprob, top, _) in enumerate(self._rows):
            self._rows[index] = (token, logprob, top, max(0, offset))
            offset += len(pieces[index])
        self._detokenizer.flush()
        self._offset = len(prompt)

    def take(self) -> dict[str, list[Any]]:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


class CompletionReplies(OpenAIReplies):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, frontend: Frontend) -> None:
        super().__init__(body, frontend)
        self._body = body
        self._text = frontend.text
        self._tables: dict[int, LogprobTable] = {}
        # With no tokenizer there is no text, and the ids are all that there is to give.
        self._with_ids = body.return_token_ids or not frontend.text.has_tokenizer
        if body.echo or body.logprobs is not None:
            frontend.text.tokenizer("echo" if body.echo else "logprobs")

    def whole_choice(self, completion: Completion) -> dict[str, Any]:
        return self._choice(completion, first=True)

    def chunk_choices(self, completion: Completion, first: bool) -> list[dict[str, Any]]:
        return [self._choice(completion, first)]

    def _choice(self, completion: Completion, first: bool) -> dict[str, Any]:
        piece = completion.take()
        prompt_ids = completion.prompt
        echoed = self._prompt_text(completion) if first and self._body.echo else None
        choice: dict[str, Any] = {"text": (echoed or "") + piece.text}
        if self._body.logprobs is not None:
            if first:
                tokenizer = self._text.tokenizer("logprobs")
                self._tables[completion.index] = LogprobTable(tokenizer, self._body.skip_special_tokens)
            table = self._tables[completion.index]
            if echoed is not None:
                table.echo(echoed, prompt_ids, completion.prompt_scores)
            table.extend(piece.token_ids, piece.scores)
            choice["logprobs"] = table.take()
        if self._with_ids:
            choice["token_ids"] = piece.token_ids
        if first and self._body.return_token_ids:
            choice["prompt_token_ids"] = prompt_ids
        return choice

    def _prompt_text(self, completion: Completion) -> str:
        prompt = completion.request.prompt
        return prompt if isinstance(prompt, str) else self._text.tokenizer("echo").decode(completion.prompt)


@router.post("/v1/completions")
@takes(CompletionBody)
def complete(frontend: Frontend, body: CompletionBody) -> Response:
    return GenerationResponse(frontend, frontend.validator.jobs(body.requests()), CompletionReplies(body, frontend))
