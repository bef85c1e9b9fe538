"""The one request that every route comes down to, and the checks on it that depend on the model."""

import random
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from headrace.contract.errors import RequestError
from headrace.contract.flags import Flags
from headrace.contract.messages import Ready, Submit
from headrace.contract.sampling import Constraint, LogprobQuery, SamplingParams
from headrace.frontend.fields import MAX_SEQUENCES, SamplingFields
from headrace.frontend.text import ModelText

GREEDY_BELOW = 1e-6
SEED_STRIDE = 0x9E3779B97F4A7C15  # between the samples of one request
LARGEST = 1e20  # a bias or temperature beyond this changes nothing more, and could overflow float32


class Logprobs(NamedTuple):
    top: int = 0
    token_ids: Sequence[int] = ()
    start: int = -1  # the first prompt position to list; -1 is none


@dataclass(frozen=True)
class GenerationRequest:
    prompt: str | list[int]
    sampling: SamplingFields
    prompt_field: str  # what the caller calls the prompt, for error messages
    stream: bool = False
    logprobs: Logprobs | None = None
    cache_partition: tuple[str, ...] = ()
    rid: str = field(default_factory=lambda: uuid.uuid4().hex)


class Job(NamedTuple):
    """One sample of a request, checked and ready for the engine."""

    rid: str
    request: GenerationRequest
    submit: Submit


class Validator:
    """Safe to call from any thread."""

    def __init__(self, flags: Flags, text: ModelText, engine: Ready) -> None:
        self._flags = flags
        self._text = text
        self._engine = engine
        self._ids = count()
        self._seeds = random.Random(flags.random_seed)

    def jobs(self, requests: Sequence[GenerationRequest]) -> list[Job]:
        """All the samples of the first request, then those of the second, and so on."""
        if len({request.sampling.n for request in requests}) > 1:
            raise RequestError("n must be the same for every prompt of a batch.")
        if (total := sum(request.sampling.n for request in requests)) > MAX_SEQUENCES:
            raise RequestError(f"The prompts times n make {total} sequences, and one call may have {MAX_SEQUENCES}.")
        return [job for request in requests for job in self._jobs(request)]

    def check_token_ids(self, name: str, token_ids: Collection[int]) -> None:
        size = self._engine.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            wrong = next(token_id for token_id in token_ids if not 0 <= token_id < size)
            raise RequestError(f"{name}: the token id {wrong} is outside the vocabulary, which is 0 to {size - 1}.")

    def _jobs(self, request: GenerationRequest) -> list[Job]:
        fields = request.sampling
        prompt, budget = self._fit(self._prompt_ids(request), fields.max_new_tokens)
        self.check_token_ids("stop_token_ids", fields.stop_token_ids)
        self.check_token_ids("logit_bias", fields.logit_bias)
        if any(fields.stop):
            self._text.tokenizer("stop")
        constraint = self._constraint(fields)
        logprobs = request.logprobs and self._query(request.logprobs, len(prompt))
        # The front end must see tokens as they come if it streams them, or if it is the one to notice the stop.
        interval = fields.stream_interval or self._flags.stream_interval
        report_every = interval if request.stream else int(any(fields.stop))
        salt = ascii(request.cache_partition) if any(request.cache_partition) else ""
        seed = self._seeds.getrandbits(64) if fields.sampling_seed is None else fields.sampling_seed

        jobs = []
        for index in range(fields.n):
            sampling = self._sampling(fields, budget, seed + index * SEED_STRIDE, constraint is not None)
            submit = Submit(next(self._ids), prompt, sampling, logprobs, constraint, salt, report_every)
            jobs.append(Job(f"{request.rid}_{index}" if fields.n > 1 else request.rid, request, submit))
        return jobs

    def _prompt_ids(self, request: GenerationRequest) -> list[int]:
        prompt = request.prompt
        if isinstance(prompt, str):
            prompt = self._text.tokenizer(request.prompt_field).encode(prompt)
        if not prompt:
            raise RequestError(f"{request.prompt_field} is empty, and the model needs at least one token.")
        self.check_token_ids(request.prompt_field, prompt)
        return prompt

    def _fit(self, prompt: list[int], wanted: int | None) -> tuple[list[int], int]:
        """The prompt and the number of tokens to generate, such that the two fit the context."""
        limit = self._engine.context_length
        needed = 1 if wanted is None else wanted
        if len(prompt) + needed > limit:
            if not self._flags.allow_auto_truncate:
                raise RequestError(
                    f"This model's maximum context length is {limit} tokens, but the request needs "
                    f"{len(prompt) + needed}: {len(prompt)} in the prompt and {needed} to generate."
                )
            prompt = prompt[: max(1, limit - min(needed, 1))]
        room = limit - len(prompt)
        return prompt, room if wanted is None else min(wanted, room)

    def _constraint(self, fields: SamplingFields) -> Constraint | None:
        for kind in ("regex", "json_schema", "ebnf"):
            if source := getattr(fields, kind):
                self._text.tokenizer(kind)
                if not self._text.eos_ids:
                    raise RequestError(f"{kind} needs an EOS token to end the output with, and this model has none.")
                return Constraint(kind, source)
        return None

    def _query(self, logprobs: Logprobs, prompt_length: int) -> LogprobQuery:
        self.check_token_ids("token_ids_logprob", logprobs.token_ids)
        if logprobs.start > prompt_length:
            raise RequestError(f"logprob_start_len is {logprobs.start}, but the prompt has {prompt_length} tokens.")
        prompt_from = logprobs.start + 1 if 0 <= logprobs.start < prompt_length else None
        return LogprobQuery(min(logprobs.top, self._engine.vocab_size), tuple(logprobs.token_ids), prompt_from)

    def _sampling(self, fields: SamplingFields, budget: int, seed: int, constrained: bool) -> SamplingParams:
        stop_ids = frozenset() if fields.ignore_eos else self._text.eos_ids.union(fields.stop_token_ids)
        if constrained:  # a complete grammar allows nothing but EOS, so that ends the output even under ignore_eos
            stop_ids |= self._text.eos_ids
        return SamplingParams(
            max_new_tokens=budget,
            min_new_tokens=fields.min_new_tokens,
            temperature=0.0 if fields.temperature < GREEDY_BELOW else min(fields.temperature, LARGEST),
            top_k=fields.top_k if 0 < fields.top_k < self._engine.vocab_size else 0,
            top_p=fields.top_p,
            min_p=fields.min_p,
            seed=(seed + 2**63) % 2**64 - 2**63,
            frequency_penalty=fields.frequency_penalty,
            presence_penalty=fields.presence_penalty,
            repetition_penalty=max(fields.repetition_penalty, 1 / LARGEST),
            logit_bias=tuple((token, max(-LARGEST, min(bias, LARGEST))) for token, bias in fields.logit_bias.items()),
            stop_ids=stop_ids,
        )
