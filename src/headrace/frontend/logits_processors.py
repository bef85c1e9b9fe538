"""Picks a request's logits processors: those that it names, and the built-in ones that its sampling fields imply."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from headrace.errors import RequestError
from headrace.frontend.request import GenerationRequest
from headrace.frontend.tokenizer.tokenizer import Tokenizer
from headrace.frontend.tokenizer_bundle import TokenizerBundle


class ProcessorChoice(NamedTuple):
    names: tuple[str, ...]  # in the order to apply them
    params: str  # JSON


def choose_processors(request: GenerationRequest, bundle: TokenizerBundle, known: Collection[str]) -> ProcessorChoice:
    fields, named = request.sampling, request.processors
    if any(name not in known for name in named):
        raise RequestError(f"custom_logit_processor must name registered processors: {', '.join(known)}.")
    if len(set(named)) < len(named):
        raise RequestError("custom_logit_processor names a processor twice.")
    if fields.custom_params and not named:
        raise RequestError("custom_params has no effect without custom_logit_processor.")

    implied: dict[str, Any] = {}  # each of these processors has one parameter, named like the processor
    if any(fields.bad_words):
        implied["bad_words_ids"] = _word_token_ids(fields.bad_words, bundle.tokenizer("bad_words"))
    if fields.allowed_token_ids is not None:
        implied["allowed_token_ids"] = fields.allowed_token_ids
    if fields.max_thinking_tokens is not None:
        bundle.tokenizer("max_thinking_tokens")
        implied["thinking_budget"] = fields.max_thinking_tokens
    names = [name for name in named if name not in implied]
    return ProcessorChoice((*names, *implied), json.dumps(fields.custom_params | implied))


def _word_token_ids(words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each word's tokens at the start of a text, and after a space."""
    texts = [space + (word.lstrip() or word) for word in words if word for space in ("", " ")]
    return [token_ids for token_ids in tokenizer.encode_each(texts, cut=False) if token_ids]
