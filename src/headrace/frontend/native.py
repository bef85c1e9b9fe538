"""SGLang's own request and reply, which /generate and `Engine.generate` share."""

import time
import uuid
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from headrace.contract.errors import RequestError
from headrace.contract.flags import Flags
from headrace.contract.sampling import Score
from headrace.frontend.completion import Completion
from headrace.frontend.fields import Fields, ListedTokens, SamplingFields, TopLogprobs
from headrace.frontend.request import GenerationRequest, Logprobs
from headrace.frontend.text import ModelText

Start = Annotated[int, Field(ge=-1)]


class GenerateBody(Fields):
    """Most fields are one value for all prompts, or a list with one for each."""

    unsupported = frozenset({
        "lora_path", "image_data", "audio_data", "video_data", "input_embeds", "priority", "session_params",
        "return_hidden_states", "return_routed_experts", "routed_experts_start_len", "custom_logit_processor",
        "routed_dp_rank", "bootstrap_host", "bootstrap_port", "bootstrap_room", "return_bytes", "return_entropy",
        "background",
    })  # fmt: skip

    text: str | list[str] | None = None
    input_ids: list[int] | list[list[int]] | None = None
    sampling_params: SamplingFields | list[SamplingFields] = Field(default_factory=SamplingFields)
    stream: bool = False
    rid: str | list[str] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: Start | list[Start] = -1
    top_logprobs_num: TopLogprobs | list[TopLogprobs] = 0
    token_ids_logprob: ListedTokens | list[ListedTokens | None] = Field(default_factory=list)
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    cache_salt: str | list[str | None] = ""
    extra_key: str | list[str | None] = ""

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
        partitions = zip(spread("cache_salt"), spread("extra_key"), strict=True)
        columns = zip(prompts, spread("sampling_params"), logprobs, partitions, rids, strict=True)
        return [
            GenerationRequest(prompt, sampling, prompt_field, self.stream, query, partition, rid)
            for prompt, sampling, query, partition, rid in columns
        ]


def _is_nested(values: list[Any] | None) -> bool:
    return bool(values and not isinstance(values[0], int))


class NativeReplies:
    """Makes the reply to each update of a call. Streamed ones are cumulative, unless the flag asks for increments."""

    def __init__(self, body: GenerateBody, flags: Flags, text: ModelText) -> None:
        self._body = body
        self._flags = flags
        self._model_text = text
        self._tokenizer = text.tokenizer("return_text_in_logprobs") if body.return_text_in_logprobs else None
        self._incremental = body.stream and flags.incremental_streaming_output
        self._so_far: dict[int, dict[str, Any]] = {}  # for each unfinished completion, the parts that grow

    def whole(self, completions: list[Completion]) -> dict[str, Any] | list[dict[str, Any]]:
        replies = [self.reply(completion) for completion in completions]
        return replies if self._is_list(completions[0]) else replies[0]

    def reply(self, completion: Completion) -> dict[str, Any]:
        parts = self._grow(completion)
        reply = {"text": parts.pop("text"), "output_ids": parts.pop("output_ids")}
        if not self._model_text.has_tokenizer:
            del reply["text"]
        reply["meta_info"] = meta_info = {
            "id": completion.rid,
            "finish_reason": completion.finish and self._finish_reason(completion),
            "prompt_tokens": len(completion.submit.prompt),
            "completion_tokens": len(completion.token_ids),
            "cached_tokens": completion.cached_tokens,
            "reasoning_tokens": 0,
            "weight_version": self._flags.weight_version,
            "num_retractions": completion.preemptions,
            **parts,
        }
        if completion.request.logprobs:
            meta_info["output_token_logprobs_length"] = len(completion.token_ids)
        if completion.finish:
            meta_info["e2e_latency"] = time.perf_counter() - completion.started
        if self._body.return_prompt_token_ids:
            reply["prompt_token_ids"] = list(completion.submit.prompt)
        if self._body.stream and self._is_list(completion):
            reply["index"] = completion.index
        return reply

    def _is_list(self, completion: Completion) -> bool:
        return self._body.is_batch or completion.request.sampling.n > 1

    def _grow(self, completion: Completion) -> dict[str, Any]:
        piece = completion.take()
        earlier = self._so_far.pop(completion.index, None)
        parts: dict[str, Any] = {"text": piece.text, "output_ids": piece.token_ids}
        if logprobs := completion.request.logprobs:
            listed = completion.submit.prompt[logprobs.start :] if logprobs.start >= 0 and earlier is None else []
            parts |= self._logprob_lists("input", logprobs, listed, [None, *completion.prompt_scores] if listed else [])
            parts |= self._logprob_lists("output", logprobs, piece.token_ids, list(piece.scores))
        if earlier:
            parts = {name: earlier[name] + part for name, part in parts.items()}
        if completion.finish is None:
            self._so_far[completion.index] = (
                {} if self._incremental else {name: part[:] for name, part in parts.items()}
            )
        return parts

    def _logprob_lists(
        self, side: str, logprobs: Logprobs, token_ids: list[int], scores: list[Score | None]
    ) -> dict[str, list[Any]]:
        def entry(logprob: float | None, token_id: int) -> list[Any]:
            return [logprob, token_id, self._tokenizer and self._tokenizer.token_text(token_id)]

        own = zip(scores, token_ids, strict=False)  # a request for no tokens has a score, but no token
        lists: dict[str, list[Any]] = {
            f"{side}_token_logprobs": [entry(s.logprob if s else None, token) for s, token in own]
        }
        if logprobs.top:
            lists[f"{side}_top_logprobs"] = [s and [entry(value, token) for token, value in s.top] for s in scores]
        if logprobs.token_ids:
            lists[f"{side}_token_ids_logprobs"] = [s and list(map(entry, s.chosen, logprobs.token_ids)) for s in scores]
        return lists

    def _finish_reason(self, completion: Completion) -> dict[str, Any]:
        assert completion.finish is not None
        match completion.finish.reason:
            case "stop":
                return {"type": "stop", "matched": completion.matched}
            case "abort":
                return {"type": "abort", "message": completion.finish.message, "status_code": None, "err_type": None}
            case "length":
                stop_ids = self._model_text.eos_ids.union(completion.request.sampling.stop_token_ids)
                passed = ({"position": at} for at, token in enumerate(completion.token_ids) if token in stop_ids)
                return {"type": "length", "length": len(completion.token_ids), "ignored_stop": next(passed, None)}
