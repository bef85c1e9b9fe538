"""/v1/score and `Engine.score`: the probabilities of some labels as the next token."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from headrace.errors import RequestError
from headrace.frontend.async_engine import AsyncEngine
from headrace.frontend.output_processor import RequestState
from headrace.frontend.pooling.embed import PoolingFields, softmax
from headrace.frontend.protocol.fields import Batch, ListedTokens, TokenIds
from headrace.frontend.request import ChildRequest
from headrace.frontend.tokenizer.token_ids import check_token_ids

NAME = "query with items"


class ScoreResult(NamedTuple):
    scores: list[list[float]]  # [item][label]
    prompt_tokens: int


class ScoreRequest(PoolingFields):
    unsupported = frozenset({
        "query_embed_overrides", "item_embed_overrides", "score_extraction_token", "return_token_logprobs",
        "instruction",
    })  # fmt: skip

    query: str | TokenIds
    items: str | Batch[str] | Batch[TokenIds]
    label_token_ids: ListedTokens = Field(default_factory=list)  # a classifier has labels of its own
    apply_softmax: bool = False
    item_first: bool = False
    temperature: Annotated[float, Field(ge=1e-6)] = 1.0

    def child_requests(self, frontend: AsyncEngine, bounded: bool = False) -> list[ChildRequest]:
        if self.use_activation is not None:
            raise RequestError("use_activation is not supported here. Use apply_softmax.")
        items: list[Any] = [self.items] if isinstance(self.items, str) else self.items
        if not items or not isinstance(items[0], type(self.query)):
            raise RequestError("items must have at least one entry, and be text if query is, or else token ids.")
        if bounded:  # before the query is copied for each item. A character counts as a token
            frontend.input_processor.call_size().inputs.spend(len(items) * len(self.query))
        prompts = [item + self.query if self.item_first else self.query + item for item in items]
        if frontend.bundle.pooling and frontend.bundle.pooling.classifies:
            if self.label_token_ids:
                raise RequestError("label_token_ids has no effect: a classifier's head gives the scores.")
            return self.pooling_requests(frontend, NAME, prompts, bounded)
        if not self.label_token_ids:
            raise RequestError("label_token_ids must have at least one entry.")
        check_token_ids("label_token_ids", self.label_token_ids, frontend.engine.vocab_size)
        # Among the labels alone, tempering is left to the host: on the device it could push them all to the floor.
        temperature = 1.0 if self.apply_softmax else self.temperature
        return self.label_requests(frontend, NAME, prompts, self.label_token_ids, temperature, bounded)

    def result(self, frontend: AsyncEngine, completions: list[RequestState]) -> ScoreResult:
        tokens = sum(len(completion.prompt) for completion in completions)
        if frontend.bundle.pooling:
            logits = self.vectors(frontend, completions) / np.float32(self.temperature)
            return ScoreResult((softmax(logits) if self.apply_softmax else logits).tolist(), tokens)
        rows = []
        for completion in completions:
            if not (scores := completion.take().logprobs):
                raise RequestError("The request was aborted.", 503)
            rows.append(self._probabilities(scores[0].chosen))
        return ScoreResult(rows, tokens)

    def _probabilities(self, logprobs: list[float]) -> list[float]:
        if not self.apply_softmax:
            return [math.exp(logprob) for logprob in logprobs]
        best = max(logprobs)
        weights = [math.exp((logprob - best) / self.temperature) for logprob in logprobs]
        total = sum(weights)
        return [weight / total for weight in weights]
