"""SGLang's native request (its GenerateReqInput), which /generate and `Engine.generate` share."""

import uuid
from types import MappingProxyType
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from headrace.errors import RequestError
from headrace.frontend.lora_registry import LoRAChoice
from headrace.frontend.multimodal.placeholders import spread_media
from headrace.frontend.protocol.fields import (
    INTERNAL_FIELDS,
    NO_WATERMARK,
    POSITION_FIELDS,
    TILING_FIELDS,
    Batch,
    Count,
    HiddenStates,
    ListedTokens,
    Many,
    Media,
    Name,
    Priority,
    SamplingFields,
    TokenIds,
    TopLogprobs,
)
from headrace.frontend.protocol.routing import RoutedFields
from headrace.frontend.request import GenerationRequest, Logprobs, processor_names

Start = Annotated[int, Field(ge=-1)]


class GenerateRequest(RoutedFields):
    """Most fields are one value for all prompts, or a list with one for each."""

    unsupported = TILING_FIELDS | INTERNAL_FIELDS | {
        "video_data", "input_embeds", "session_params", "require_reasoning", "encoder_urls", "encoder_handoff",
        "need_wait_for_mm_inputs", "num_items_assigned", "return_bytes", "return_entropy", "return_indexer_topk",
        "return_sampling_mask", "return_flat_raw_sampling_mask", "return_flat_raw_top_logprobs",
        "return_flat_raw_output_top_logprobs", "token_ids_logprob_rows",
        # vLLM's. `sampling_params` has the first two, and grammars under other names.
        "bad_words", "allowed_token_ids", "structured_outputs", "guided_json", "guided_regex", "guided_choice",
        "guided_grammar",
    }  # fmt: skip
    accepts_only = MappingProxyType({**POSITION_FIELDS, "watermark": NO_WATERMARK, "bidir_prefix_len": (-1,)})

    model: Name | None = None
    text: str | Batch[str] | None = None
    input_ids: TokenIds | Batch[TokenIds] | None = None
    sampling_params: SamplingFields | Batch[SamplingFields] = Field(default_factory=SamplingFields)
    max_thinking_tokens: Count | None = None
    image_data: Media = None
    audio_data: Media = None
    stream: bool = False
    log_metrics: bool = True
    no_logs: bool = False
    rid: Name | Batch[Name] | None = None
    return_logprob: bool | Many[bool] = False
    logprob_start_len: Start | Many[Start] = -1
    top_logprobs_num: TopLogprobs | Many[TopLogprobs] = 0
    token_ids_logprob: ListedTokens | Batch[ListedTokens | None] = Field(default_factory=list)
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    cache_salt: Name | Batch[Name | None] = ""
    extra_key: Name | Batch[Name | None] = ""
    lora_path: Name | Batch[Name | None] = ""
    priority: Priority | Many[Priority] = 0
    return_hidden_states: HiddenStates | Many[HiddenStates] = False
    return_routed_experts: bool | Many[bool] = False
    routed_experts_start_len: Count | Many[Count] = 0
    custom_logit_processor: str | Batch[str | Many[str] | None] = ""  # for one prompt, a list names several

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if (self.text is None) == (self.input_ids is None):
            raise ValueError("give either text (in Python, prompt) or input_ids, and not both")
        if self.text == []:
            raise ValueError("text is an empty list")
        return self

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or _is_nested(self.input_ids)

    def requests(self) -> list[GenerationRequest]:
        prompt_field = "text" if self.input_ids is None else "input_ids"
        prompts = getattr(self, prompt_field) if self.is_batch else [getattr(self, prompt_field)]

        def spread(name: str) -> list[Any]:
            value = getattr(self, name)
            if not (_is_nested(value) if name == "token_ids_logprob" else isinstance(value, list)):
                return [value] * len(prompts)
            if len(value) != len(prompts):
                raise RequestError(f"{name} has {len(value)} entries, for {len(prompts)} prompts.")
            return list(value)

        rids = spread("rid")
        if not isinstance(self.rid, list):
            stem = self.rid or uuid.uuid4().hex
            rids = [f"{stem}_{index}" for index in range(len(prompts))] if self.is_batch else [stem]
        queries = zip(*map(spread, ("top_logprobs_num", "token_ids_logprob", "logprob_start_len")), strict=True)
        logprobs = [
            Logprobs(top, token_ids or (), start) if wanted else None
            for wanted, (top, token_ids, start) in zip(spread("return_logprob"), queries, strict=True)
        ]
        experts = zip(spread("return_routed_experts"), spread("routed_experts_start_len"), strict=True)
        processors = spread("custom_logit_processor") if self.is_batch else [self.custom_logit_processor]
        sampling = spread("sampling_params")
        if self.max_thinking_tokens is not None:
            sampling = [each.model_copy(update={"max_thinking_tokens": self.max_thinking_tokens}) for each in sampling]
        columns = {
            "prompt": prompts,
            "sampling": sampling,
            "logprobs": logprobs,
            "cache_partition": zip(spread("cache_salt"), spread("extra_key"), strict=True),
            "rid": rids,
            "adapter": [LoRAChoice(name, self.model) for name in spread("lora_path")],
            "priority": spread("priority"),
            "processors": map(processor_names, processors),
            "hidden_states": spread("return_hidden_states"),
            "attachments": spread_media(self.image_data, self.audio_data, len(prompts) if self.is_batch else None),
            "experts_from": [start if wanted else None for wanted, start in experts],
        }
        rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        common: dict[str, Any] = {"prompt_field": prompt_field, "takes_preferred": True, "stream": self.stream}
        common |= {"measured": self.log_metrics, "logged": not self.no_logs}
        return self.routed([GenerationRequest(**row, **common) for row in rows])


def _is_nested(values: list[Any] | None) -> bool:
    return bool(values and not isinstance(values[0], int))
