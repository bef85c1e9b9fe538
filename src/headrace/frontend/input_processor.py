"""Input processing: validates a request against the model, tokenises it, and builds its `EngineRequest`s."""

import os
import random
from array import array
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import count

import numpy as np
from msgspec.structs import replace

from headrace.config.server_args import Flags
from headrace.contract.messages import EngineInfo, EngineRequest
from headrace.contract.multimodal import MultiModalItem
from headrace.contract.sampling import Constraint, LogprobQuery, SamplingParams
from headrace.errors import RequestError
from headrace.frontend.call_size import CallSize
from headrace.frontend.defaults import preferred_sampling, with_defaults
from headrace.frontend.logits_processors import choose_processors
from headrace.frontend.lora_registry import LoRARegistry
from headrace.frontend.model_text import ModelText
from headrace.frontend.multimodal.checks import (
    check_fits_one_step,
    check_not_truncated,
    out_of_vocab_positions,
    salted,
    with_in_vocab_ids,
)
from headrace.frontend.multimodal.placeholders import Attachment, Prompt
from headrace.frontend.protocol.routing import bootstrap_of, dp_rank_of, prefill_only
from headrace.frontend.protocol.structural_tag import structural_grammar
from headrace.frontend.request import ChildRequest, GenerationRequest, Logprobs
from headrace.frontend.schemas import ResponseSchemas
from headrace.frontend.stops import StopPattern, compile_stop_regex

GREEDY_BELOW = 1e-6
SEED_STRIDE = 0x9E3779B97F4A7C15  # between the samples of one request
LARGEST = 1e20  # a bias, penalty or temperature beyond this changes nothing more, and could overflow float32
NO_TOKENS = SamplingParams(max_new_tokens=0)
ORIGINAL_LOGPROB_VARIABLES = ("SGLANG_RETURN_ORIGINAL_LOGPROB", "RETURN_ORIGINAL_LOGPROB")


class InputProcessor:
    """Safe to call from any thread."""

    def __init__(self, flags: Flags, text: ModelText, engine: EngineInfo, adapters: LoRARegistry) -> None:
        self._flags = flags
        self._text = text
        self._engine = engine
        self._adapters = adapters
        self._preferred = preferred_sampling(flags)
        self.schemas = ResponseSchemas()
        self._ids = count()
        self._seeds = random.Random(flags.random_seed)
        settings = (os.environ.get(name, "").lower() for name in ORIGINAL_LOGPROB_VARIABLES)
        self._original_logprobs = any(setting in ("1", "true", "yes") for setting in settings)

    def process_inputs(self, requests: Sequence[GenerationRequest], bounded: bool = True) -> list[ChildRequest]:
        """All the samples of the first request, then those of the second, and so on.

        A call from this process need not be `bounded` in size: its caller spends only their own memory.
        """
        self._text.check_generates()
        if len({request.sampling.n for request in requests}) > 1:
            raise RequestError("n must be the same for every prompt of a batch.")
        size = self.call_size()
        if bounded:
            size.check_sequences(sum(request.sampling.n for request in requests))
            size.stop_patterns.spend(len({source for each in requests for source in each.sampling.stop_regex}))
        children, compile_once = [], cache(compile_stop_regex)
        fetched = self._text.fetch([each.attachments for each in requests])
        for request, attachments in zip(requests, fetched, strict=True):
            children += self._child_requests(with_defaults(request, self._preferred), attachments, compile_once)
            if bounded:
                size.add(children[-1])
        return children

    def call_size(self) -> CallSize:
        return CallSize(self._flags, self._engine)

    def process_pooling_input(
        self, request: GenerationRequest, token_ids: list[int], num_type1_tokens: int = 0
    ) -> ChildRequest:
        """The last `num_type1_tokens` tokens have token type 1, which is sent as the id plus the vocabulary size."""
        name, limit = request.prompt_field, self._engine.context_length
        if not token_ids:
            raise RequestError(f"{name} is empty, and the model needs at least one token.")
        if len(token_ids) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but {name} has {len(token_ids)}. "
                "Send truncate to cut it."
            )
        self._check_priority(request)
        packed = self._pack(name, token_ids, request.media)
        if num_type1_tokens:
            typed = np.frombuffer(packed, np.int32).copy()
            typed[-num_type1_tokens:] += self._engine.vocab_size
            packed = typed.tobytes()
        check_fits_one_step(request.media, self._engine)
        salt, media = salted(request.cache_salt, request.media, self._text.open_processor())
        priority, adapter = request.priority, self._adapters.resolve(request.adapter)
        engine_request = EngineRequest(
            next(self._ids), packed, NO_TOKENS, cache_salt=salt, priority=priority, media=media, adapter=adapter
        )
        return ChildRequest(request.rid, request, token_ids, engine_request, [])

    def check_token_ids(self, name: str, token_ids: Collection[int]) -> bytes:
        """Checks that the ids are in the vocabulary, and returns them packed as 32 bits each."""
        size = self._engine.vocab_size
        with suppress(OverflowError):  # an id is negative or huge
            packed = array("I", token_ids).tobytes()
            if np.frombuffer(packed, np.uint32).max(initial=0) < size:  # thrice as fast as min and max
                return packed
        wrong = next(token_id for token_id in token_ids if not 0 <= token_id < size)
        raise RequestError(f"{name}: the token id {wrong} is outside the vocabulary, which is 0 to {size - 1}.")

    def _pack(self, name: str, prompt: list[int], media: Sequence[MultiModalItem]) -> bytes:
        return self.check_token_ids(name, with_in_vocab_ids(prompt, media, self._engine.vocab_size))

    def _child_requests(
        self, request: GenerationRequest, attachments: Sequence[Attachment], compile_stop: Callable[[str], StopPattern]
    ) -> list[ChildRequest]:
        """One child for each of the request's `n` samples."""
        fields, adapter = request.sampling, self._adapters.resolve(request.adapter)
        prompt, media = self._prompt(request, attachments)
        packed = self._pack(request.prompt_field, prompt, media)
        prompt, budget = self._fit_to_context(prompt, fields.max_new_tokens)
        packed = packed[: 4 * len(prompt)]
        self._check_options(request)
        constraint = self._constraint(request)
        sampling = self._sampling_params(request, budget, constraint is not None)
        logprobs = self._logprob_query(request, len(prompt))
        stop_patterns = [compile_stop(source) for source in fields.stop_regex if source]
        # The front end must see tokens as they come if it streams them, or if it is the one to notice the stop.
        interval = fields.stream_interval or self._flags.stream_interval
        report_every = interval if request.stream else int(any(fields.stop) or any(stop_patterns))
        self._check_media(request, prompt, media)
        salt, media = salted(request.cache_salt, media, self._text.open_processor())
        seed = self._seeds.getrandbits(64) if fields.sampling_seed is None else fields.sampling_seed
        dp_rank = dp_rank_of(request, self._flags)
        bootstrap = request.bootstrap_info and bootstrap_of(request.bootstrap_info, self._flags, packed, salt, media)
        if bootstrap and self._flags.disaggregation_mode == "prefill":
            request, sampling, logprobs, constraint = prefill_only(request), NO_TOKENS, None, None
        check = None
        if constraint and constraint.kind == "json_schema":
            grammar, check = self.schemas.read(constraint.source, request.strict_schema)
            constraint = replace(constraint, source=grammar)

        children = []
        for index in range(fields.n):
            seeded = replace(sampling, seed=(seed + index * SEED_STRIDE + 2**63) % 2**64 - 2**63)
            engine_request = EngineRequest(
                next(self._ids), packed, seeded, logprobs, constraint, salt, report_every, request.priority, media,
                adapter, dp_rank, bootstrap,
            )  # fmt: skip
            rid = f"{request.rid}_{index}" if fields.n > 1 else request.rid
            children.append(ChildRequest(rid, request, prompt, engine_request, stop_patterns, check))
        return children

    def _check_options(self, request: GenerationRequest) -> None:
        fields = request.sampling
        self.check_token_ids("stop_token_ids", fields.stop_token_ids)
        self.check_token_ids("logit_bias", fields.logit_bias)
        self.check_token_ids("allowed_token_ids", fields.allowed_token_ids or ())
        if any(fields.stop) or any(fields.stop_regex):
            self._text.tokenizer("stop" if any(fields.stop) else "stop_regex")
        self._check_priority(request)

    def _check_priority(self, request: GenerationRequest) -> None:
        if request.priority and not self._flags.enable_priority_scheduling:
            raise RequestError("priority needs the server to be started with --enable-priority-scheduling.")

    def _check_media(self, request: GenerationRequest, prompt: list[int], media: Sequence[MultiModalItem]) -> None:
        check_not_truncated(media, len(prompt), self._engine.context_length)
        check_fits_one_step(media, self._engine)
        last = max(out_of_vocab_positions(prompt, media, self._engine.vocab_size), default=0)
        if request.logprobs and 0 <= request.logprobs.start < last:
            raise RequestError(f"This model gives an image no logprob, so logprob_start_len must be at least {last}.")

    def _prompt(self, request: GenerationRequest, attachments: Sequence[Attachment]) -> Prompt:
        prompt = request.prompt
        if isinstance(prompt, str):
            cut = self._flags.allow_auto_truncate and not attachments
            prompt = self._text.tokenizer(request.prompt_field).fit(prompt, cut)
        if attachments:
            return self._text.bind(prompt, attachments)
        if isinstance(prompt, str):
            prompt = self._text.tokenizer(request.prompt_field).encode(prompt, request.add_special_tokens)
        if not prompt:
            raise RequestError(f"{request.prompt_field} is empty, and the model needs at least one token.")
        return Prompt(prompt, request.media)

    def _fit_to_context(self, prompt: list[int], wanted: int | None) -> tuple[list[int], int]:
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
        remaining = limit - len(prompt)
        return prompt, remaining if wanted is None else min(wanted, remaining)

    def _constraint(self, request: GenerationRequest) -> Constraint | None:
        fields, chat = request.sampling, request.chat
        tool_grammar = chat.tool_grammar if chat else None
        if not fields.constraints and tool_grammar is None:
            return None
        name = next(iter(fields.constraints), "tools")
        tokenizer = self._text.tokenizer(name)
        if not self._text.eos_ids:
            raise RequestError(f"{name} needs an EOS token to end the output with, and this model has none.")
        preamble = chat.preamble if chat else None
        match name:
            case "regex" | "json_schema" | "ebnf" | "lark":
                return Constraint(name, getattr(fields, name), name, preamble, alternative=tool_grammar)
            case "structural_tag":
                source = structural_grammar(fields.structural_tag, tokenizer)
                return Constraint("lark", source, name, preamble, alternative=tool_grammar)
        assert tool_grammar is not None
        return Constraint("lark", tool_grammar, name)

    def _logprob_query(self, request: GenerationRequest, prompt_length: int) -> LogprobQuery | None:
        if request.logprobs is None and not request.hidden_states and request.experts_from is None:
            return None
        top, token_ids, start = request.logprobs or Logprobs()
        self.check_token_ids("token_ids_logprob", token_ids)
        if start > prompt_length:
            raise RequestError(f"logprob_start_len is {start}, but the prompt has {prompt_length} tokens.")
        if request.hidden_states is True:
            start = 0
        if (first := request.experts_from) is not None:
            if not self._engine.routed_experts:
                raise RequestError("return_routed_experts needs a model with experts, and this one has none.")
            if first > prompt_length:
                raise RequestError(f"routed_experts_start_len is {first}, but the prompt has {prompt_length} tokens.")
            start = first if start < 0 else min(start, first)
        original = request.sampling.return_original_logprob
        return LogprobQuery(
            top=min(top, self._engine.vocab_size),
            token_ids=tuple(token_ids),
            prompt_from=start + 1 if 0 <= start < prompt_length else None,
            original=self._original_logprobs if original is None else original,
            hidden=bool(request.hidden_states),
            experts=request.experts_from is not None,
        )

    def _sampling_params(self, request: GenerationRequest, budget: int, constrained: bool) -> SamplingParams:
        fields = request.sampling
        stop_ids = frozenset() if fields.ignore_eos else self._text.eos_ids.union(fields.stop_token_ids)
        if constrained:  # a complete grammar allows nothing but EOS, so that ends the output even under ignore_eos
            stop_ids |= self._text.eos_ids
        processors = choose_processors(request, self._text, self._engine.logits_processors)
        return SamplingParams(
            max_new_tokens=budget,
            min_new_tokens=fields.min_new_tokens,
            temperature=0.0 if fields.temperature < GREEDY_BELOW else min(fields.temperature, LARGEST),
            top_k=fields.top_k if 0 < fields.top_k < self._engine.vocab_size else 0,
            top_p=fields.top_p,
            min_p=fields.min_p,
            frequency_penalty=fields.frequency_penalty,
            presence_penalty=fields.presence_penalty,
            repetition_penalty=max(1 / LARGEST, min(fields.repetition_penalty, LARGEST)),
            logit_bias=tuple((token, max(-LARGEST, min(bias, LARGEST))) for token, bias in fields.logit_bias.items()),
            stop_ids=stop_ids,
            processors=processors.names,
            processor_params=processors.params,
        )


def refuse_truncation(prompts: Sequence[list[int]], most: int | None) -> None:
    """For a model that generates, `truncate_prompt_tokens` passes only where it would cut nothing."""
    if most is not None and 0 < most < (longest := max(map(len, prompts))):
        raise RequestError(
            f"truncate_prompt_tokens is {most}, but a prompt has {longest} tokens, and this route cuts none."
        )
