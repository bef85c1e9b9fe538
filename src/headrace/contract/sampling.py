"""Validated sampling parameters, grammar constraints, and logprob queries and results."""

from typing import Literal

from msgspec import Struct

LOGPROB_FLOOR = -9999.0
"""Stands in for minus infinity, which JSON cannot carry."""

JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,32}"
"""Between the tokens of constrained JSON. It is bounded, or a model can fill its whole budget with blanks."""


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # signed 64-bit
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_ids: frozenset[int] = frozenset()  # EOS ids included
    processors: tuple[str, ...] = ()  # by their registered names, in the order to apply them
    processor_params: str = "{}"  # JSON


class Constraint(Struct, frozen=True):
    """A grammar that the whole output must match."""

    kind: Literal["regex", "json_schema", "ebnf", "lark"]
    source: str
    field: str  # the request field that gave it, for error messages
    preamble: str | None = None  # a Lark grammar for the whole output, in which the above is `@body`
    alternative: str | None = None  # a Lark grammar that the whole output may match instead


class LogprobQuery(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Asks for a `Logprob` for each output token, and for each prompt token from `prompt_from` on."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    prompt_from: int | None = None  # at least 1: nothing predicts the first token
    original: bool = False  # output logprobs are taken before the division by temperature


class Logprob(Struct, frozen=True, array_like=True):
    """The logprobs at one position."""

    logprob: float  # of the token that stands there
    top: list[tuple[int, float]]  # (token id, logprob), best first
    chosen: list[float]  # one for each of the query's `token_ids`
