"""What OpenAI's two completion routes have in common."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from headrace.contract.errors import RequestError
from headrace.contract.sampling import Score
from headrace.frontend import Frontend
from headrace.frontend.adapters import AdapterChoice
from headrace.frontend.completion import Completion
from headrace.frontend.fields import (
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
    parse,
)
from headrace.frontend.limits import MAX_CHOICES
from headrace.frontend.request import GenerationRequest, Logprobs, processor_names
from headrace.frontend.routed import RoutedFields
from headrace.frontend.tokenizer import Tokenizer


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Fields):
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    model_config = ConfigDict(extra="allow")  # a structural tag's own fields

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> dict[str, str]:
        """As a field of `sampling_params`."""
        match self.type, self.json_schema:
            case "json_object", _:
                return {"json_schema": '{"type": "object"}'}
            case "json_schema", None:
                raise RequestError("response_format.json_schema is missing.")
            case "json_schema", NamedSchema(json_schema=schema):
                return {"json_schema": json.dumps(schema)}
            case "structural_tag", _:
                return {"structural_tag": json.dumps(self.model_extra)}
        return {}


class OpenAIBody(CommonSampling, RoutedFields):
    unsupported = MEDIA_FIELDS | TILING_FIELDS | {"session_params"}

    model: Name | None = None
    lora_path: Name = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Seed | None = None
    min_tokens: Count | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    rid: Name = Field(default_factory=lambda: uuid.uuid4().hex)
    cache_salt: Name = ""
    extra_key: Name = ""
    return_token_ids: bool = False
    priority: Priority = 0
    return_hidden_states: HiddenStates = False
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0
    custom_logit_processor: str | Many[str] = ""

    def sampling(self, max_tokens: int | None, defaults: Mapping[str, Any]) -> SamplingFields:
        """The route's `defaults` do not count as set, since the operator's come before them."""
        fields = {name: getattr(self, name) for name in self.model_fields_set.intersection(CommonSampling.model_fields)}
        if self.response_format and (constraint := self.response_format.constraint()):
            if any(fields.get(name) for name in constraint):
                raise RequestError(f"response_format and {min(constraint)} cannot be set together.")
            fields |= constraint
        renamed = {"sampling_seed": self.seed, "max_new_tokens": max_tokens, "min_new_tokens": self.min_tokens}
        own = {name: value for name, value in renamed.items() if value is not None} | fields
        return SamplingFields.model_construct(set(own), **vars(parse(SamplingFields, {**defaults, **own})))

    def request(
        self, prompt: str | list[int], field: str, sampling: SamplingFields, logprobs: Logprobs | None, suffix: str = ""
    ) -> GenerationRequest:
        return GenerationRequest(
            prompt=prompt,
            sampling=sampling,
            prompt_field=field,
            takes_preferred=True,
            stream=self.stream,
            logprobs=logprobs,
            cache_partition=(self.cache_salt, self.extra_key),
            rid=self.rid + suffix,
            priority=self.priority,
            adapter=AdapterChoice(self.lora_path, self.model),
            processors=processor_names(self.custom_logit_processor),
            hidden_states="last" if self.return_hidden_states else False,
            experts_from=self.routed_experts_start_len if self.return_routed_experts else None,
        )


class Usage:
    """Running totals, since a stream can want them with every event. A prompt counts once, whatever `n` is."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._firsts: dict[int, Completion] = {}  # by prompt, the sample that was heard of first
        self._counted: dict[int, dict[str, int]] = {}  # by completion
        self._totals = Counter[str]()

    def after(self, changed: Iterable[Completion]) -> dict[str, Any]:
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


class OpenAIReplies(ABC):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIBody, frontend: Frontend) -> None:
        self._options = body.stream_options
        self._usage = Usage(body.n)
        self._envelope = {"id": body.rid, "created": int(time.time()), "model": body.model or frontend.model_name}
        self._chunk_envelope = self._envelope | {"object": self.chunk_object}
        self._begun: set[int] = set()

    @abstractmethod
    def whole_choice(self, completion: Completion) -> dict[str, Any]: ...

    @abstractmethod
    def chunk_choices(self, completion: Completion, first: bool) -> list[dict[str, Any]]: ...

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        choices = [_choice(each, self.whole_choice(each), last=True) for each in completions]
        metadata = {"weight_version": completions[0].weight_version}
        contents = {"choices": choices, "usage": self._usage.after(completions), "metadata": metadata}
        return {**self._envelope, "object": self.whole_object, **contents, **_extension(completions[0])}

    def events(self, completion: Completion) -> Iterable[Any]:
        choices = self.chunk_choices(completion, first=completion.index not in self._begun)
        self._begun.add(completion.index)
        usage = self._usage.after([completion]) if self._options.continuous_usage_stats else None
        return [self._chunk([_choice(completion, choice, choice is choices[-1])], usage) for choice in choices]

    def last_events(self, completions: list[Completion]) -> Iterable[Any]:
        if extension := _extension(completions[0]):
            yield self._chunk([], None) | extension
        if self._options.include_usage:
            yield self._chunk([], self._usage.after(completions))

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> dict[str, Any]:
        return {**self._chunk_envelope, "choices": choices, "usage": usage}


def logprob_entry(tokenizer: Tokenizer, token_id: int, score: Score) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        spelled = tokenizer.token_bytes(token_id)
        return {"token": spelled.decode(errors="replace"), "bytes": list(spelled), "logprob": logprob}

    return entry(token_id, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}


def _choice(completion: Completion, contents: dict[str, Any], last: bool) -> dict[str, Any]:
    choice = {"index": completion.index, "logprobs": None, "finish_reason": None, "matched_stop": None, **contents}
    if last and completion.finish:
        choice["finish_reason"] = "tool_calls" if completion.called_tools else completion.finish.reason
        choice["matched_stop"] = completion.matched
        if completion.hidden_states:
            choice["hidden_states"] = completion.hidden_states[-1]
        if completion.index:  # SGLang has a place only for the first choice's, in the reply itself
            choice |= _extension(completion)
    return choice


def _extension(completion: Completion) -> dict[str, Any]:
    return {} if completion.request.experts_from is None else {"sglext": {"routed_experts": completion.routed_experts}}
