"""The request logger (--log-requests): the only place where a prompt or an answer gets into the log."""

import json
import logging
from typing import Any

from headrace.frontend.output_processor import RequestState
from headrace.frontend.tokenizer_bundle import TokenizerBundle

WITH_SAMPLING, WITH_EXCERPTS, WITH_ALL_TEXT = 1, 2, 3  # the values of --log-requests-level
EXCERPT_TOKENS = 256  # from each end

logger = logging.getLogger(__name__)


class RequestLogger:
    def __init__(self, bundle: TokenizerBundle, level: int) -> None:
        self._tokenizer = bundle.tokenizer("--log-requests") if bundle.has_tokenizer else None
        self._level = level

    def wants(self, completion: RequestState) -> bool:
        return completion.request.logged

    def begin(self, completion: RequestState) -> None:
        fields: dict[str, Any] = {"prompt_tokens": len(completion.prompt), "stream": completion.request.stream}
        if self._level >= WITH_SAMPLING:
            fields["sampling_params"] = completion.request.sampling.model_dump(exclude_unset=True)
        if self._level >= WITH_EXCERPTS:
            fields["prompt"] = self._excerpt(completion.prompt)
        _log("Received", completion, fields)

    def end(self, completion: RequestState) -> None:
        fields: dict[str, Any] = {
            "finish_reason": completion.finish.reason if completion.finish else "abort",
            "cached_tokens": completion.cached_tokens,
            "completion_tokens": len(completion.token_ids),
            "seconds": round(completion.seconds, 3),
        }
        if self._level >= WITH_EXCERPTS:
            fields["output"] = self._excerpt(completion.token_ids)
        _log("Finished", completion, fields)

    def _excerpt(self, tokens: list[int]) -> str:
        if self._level < WITH_ALL_TEXT and len(tokens) > 2 * EXCERPT_TOKENS:
            return f"{self._excerpt(tokens[:EXCERPT_TOKENS])} ... {self._excerpt(tokens[-EXCERPT_TOKENS:])}"
        return self._tokenizer.decode(tokens, False) if self._tokenizer else " ".join(map(str, tokens))


def _log(event: str, completion: RequestState, fields: dict[str, Any]) -> None:
    """As JSON, so that no prompt can forge a line of the log or drive a terminal."""
    fields = {"rid": completion.rid, **fields}
    logger.info("%s %s", event, json.dumps(fields, default=str), extra={"event": event, "fields": fields})
