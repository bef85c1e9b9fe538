"""The request fields, usage counts and response framing that /v1/completions and /v1/chat/completions share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, Field, model_validator

from headrace.contract.sampling import Logprob
from headrace.errors import RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.limits import MAX_CHOICES
from headrace.frontend.lora_registry import LoRAChoice
from headrace.frontend.output_processor import RequestState
from headrace.frontend.protocol.fields import (
    CONSTRAINTS,
    MEDIA_FIELDS,
    TILING_FIELDS,
    CommonSampling,
    Count,
    Fields,
    HiddenStates,
    Many,
    Name,
    Priority,
    SamplingFields,
    Seed,
    Truncation,
    parse,
)
from headrace.frontend.protocol.generate_output import cached_tokens_details
from headrace.frontend.protocol.routing import RoutedFields
from headrace.frontend.request import GenerationRequest, Logprobs, processor_names
from headrace.frontend.tokenizer.tokenizer import Tokenizer
from headrace.server.openai.structured_outputs import Asked, StructuredFields

UNSET = -1  # vLLM's value for not setting a seed or a budget


class StreamOptions(Fields):
    unsupported = frozenset({"include_internal_content"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(CommonSampling, RoutedFields, StructuredFields):
    unsupported = MEDIA_FIELDS | TILING_FIELDS | {
        "session_params", "return_spec_tokens_details",
        # vLLM's
        "use_beam_search", "watermarking", "vllm_xargs", "kv_transfer_params", "ec_transfer_params",
        "return_weight_versions", "return_token_offsets", "routed_experts_prompt_start",
    }  # fmt: skip
    accepts_only = MappingProxyType({
        "prompt_logprobs": (),
        "logprob_token_ids": (),
        "repetition_detection": ({}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
    })  # fmt: skip

    model: Name | None = None
    lora_path: Name = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Seed | None = None
    min_tokens: Count | None = None
    best_of: Count = 1
    truncate_prompt_tokens: Truncation | None = None
    thinking_token_budget: Annotated[int, Field(ge=UNSET, lt=2**31)] = UNSET
    include_stop_str_in_output: bool = False
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    rid: Name = Field(default_factory=lambda: uuid.uuid4().hex, validation_alias=AliasChoices("rid", "request_id"))
    cache_salt: Name = ""
    extra_key: Name = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_cached_tokens_details: bool = False
    priority: Priority = 0
    return_hidden_states: HiddenStates = False
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0
    custom_logit_processor: str | Many[str] = ""

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of > self.n:
            raise ValueError("best_of above n is not supported. Ask for that many with n and logprobs, and choose")
        return self

    def sampling(self, max_tokens: int | None, defaults: Mapping[str, Any]) -> SamplingFields:
        """The route's `defaults` do not count as set, since the operator's come before them."""
        fields = {name: getattr(self, name) for name in self.model_fields_set.intersection(CommonSampling.model_fields)}
        renamed = {
            "sampling_seed": None if self.seed == UNSET else self.seed,
            "max_new_tokens": max_tokens,
            "min_new_tokens": self.min_tokens,
            "max_thinking_tokens": None if self.thinking_token_budget == UNSET else self.thinking_token_budget,
        }
        own = {name: value for name, value in renamed.items() if value is not None} | fields | self._grammar()
        if self.include_stop_str_in_output:
            own["no_stop_trim"] = True
        return SamplingFields.model_construct(set(own), **vars(parse(SamplingFields, {**defaults, **own})))

    def _grammar(self) -> dict[str, str]:
        """Several fields may ask for the same one."""
        asked = self.grammars() | {name: Asked(name, source) for name in CONSTRAINTS if (source := getattr(self, name))}
        if len(set(asked.values())) > 1:
            raise RequestError(f"{' and '.join(asked)} cannot be set together.")
        return dict(asked.values())

    def request(
        self, prompt: str | list[int], field: str, sampling: SamplingFields, logprobs: Logprobs | None, suffix: str = ""
    ) -> GenerationRequest:
        return GenerationRequest(
            prompt=prompt,
            sampling=sampling,
            prompt_field=field,
            takes_preferred=True,
            strict_schema=self.strict_schema,
            stream=self.stream,
            logprobs=logprobs,
            cache_partition=(self.cache_salt, self.extra_key),
            rid=self.rid + suffix,
            priority=self.priority,
            adapter=LoRAChoice(self.lora_path, self.model),
            processors=processor_names(self.custom_logit_processor),
            hidden_states="last" if self.return_hidden_states else False,
            experts_from=self.routed_experts_start_len if self.return_routed_experts else None,
        )


class Usage:
    """Running totals, since a stream can want them with every event. A prompt counts once, whatever `n` is."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._firsts: dict[int, RequestState] = {}  # by prompt, the sample that was heard of first
        self._counted: dict[int, dict[str, int]] = {}  # by completion
        self._totals = Counter[str]()

    def after(self, changed: Iterable[RequestState]) -> dict[str, Any]:
        totals = self._totals
        for each in changed:
            counts = {"output": len(each.token_ids), "reasoning": each.reasoning_tokens}
            if self._firsts.setdefault(each.index // self._samples, each) is each:
                counts |= {"prompt": len(each.prompt), "cached": each.cached_tokens}
            totals.subtract(self._counted.get(each.index, {}))
            totals.update(counts)
            self._counted[each.index] = counts
        return {
            "prompt_tokens": totals["prompt"],
            "completion_tokens": totals["output"],
            "total_tokens": totals["prompt"] + totals["output"],
            "prompt_tokens_details": {"cached_tokens": totals["cached"]},
            "reasoning_tokens": totals["reasoning"],
            "completion_tokens_details": {"reasoning_tokens": totals["reasoning"]},
        }


class OpenAIResponseBuilder(ABC):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIRequest, frontend: AsyncEngine) -> None:
        self._options = body.stream_options
        self._with_cache_details = body.return_cached_tokens_details
        self._usage = Usage(body.n)
        self._envelope = {"id": body.rid, "created": int(time.time()), "model": body.model or frontend.model_name}
        self._chunk_envelope = self._envelope | {"object": self.chunk_object}
        self._begun: set[int] = set()

    @abstractmethod
    def whole_choice(self, completion: RequestState) -> dict[str, Any]: ...

    @abstractmethod
    def chunk_choices(self, completion: RequestState, first: bool) -> list[dict[str, Any]]: ...

    def whole(self, completions: list[RequestState]) -> dict[str, Any]:
        choices = [self._placed(each, self.whole_choice(each), last=True) for each in completions]
        metadata = {"weight_version": completions[0].weight_version}
        contents = {"choices": choices, "usage": self._usage.after(completions), "metadata": metadata}
        return {**self._envelope, "object": self.whole_object, **contents, **self._extension(completions[0])}

    def events(self, completion: RequestState) -> Iterable[Any]:
        choices = self.chunk_choices(completion, first=completion.index not in self._begun)
        self._begun.add(completion.index)
        usage = self._usage.after([completion]) if self._options.continuous_usage_stats else None
        return [self._chunk([self._placed(completion, choice, choice is choices[-1])], usage) for choice in choices]

    def last_events(self, completions: list[RequestState]) -> Iterable[Any]:
        if extension := self._extension(completions[0]):
            yield self._chunk([], None) | extension
        if self._options.include_usage:
            yield self._chunk([], self._usage.after(completions))

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> dict[str, Any]:
        return {**self._chunk_envelope, "choices": choices, "usage": usage}

    def _placed(self, completion: RequestState, contents: dict[str, Any], last: bool) -> dict[str, Any]:
        """A choice, with its index and, if it is the `last` of its completion, how that ended."""
        choice = {"index": completion.index, "logprobs": None, "finish_reason": None, "matched_stop": None, **contents}
        if last and completion.finish:
            choice["finish_reason"] = "tool_calls" if completion.called_tools else completion.finish.reason
            choice["matched_stop"] = completion.matched
            if completion.extras.hidden_states:
                choice["hidden_states"] = completion.extras.hidden_states[-1]
            if completion.index:  # SGLang has a place only for the first choice's, in the reply itself
                choice |= self._extension(completion)
        return choice

    def _extension(self, completion: RequestState) -> dict[str, Any]:
        extension: dict[str, Any] = {}
        if completion.request.experts_from is not None:
            extension["routed_experts"] = completion.routed_experts
        if self._with_cache_details:
            extension["cached_tokens_details"] = cached_tokens_details(completion)
        return {"sglext": extension} if extension else {}


def logprob_entry(tokenizer: Tokenizer, token_id: int, score: Logprob, as_ids: bool = False) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        raw = tokenizer.token_bytes(token_id)
        token = id_as_token(token_id) if as_ids else raw.decode(errors="backslashreplace")
        return {"token": token, "bytes": list(raw), "logprob": logprob}

    return entry(token_id, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}


def id_as_token(token_id: int) -> str:
    """As vLLM writes it."""
    return f"token_id:{token_id}"
