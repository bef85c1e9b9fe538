"""Input processing: tokenises a request's prompt, fits it to the context, and builds its `EngineRequest`s."""

import random
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count

from msgspec.structs import replace

from headrace.config.server_args import Flags
from headrace.contract.messages import TOKEN_BYTES, EngineInfo, EngineRequest
from headrace.contract.multimodal import MultiModalItem
from headrace.contract.sampling import SamplingParams
from headrace.errors import RequestError
from headrace.frontend.call_size import CallSize
from headrace.frontend.defaults import preferred_sampling, with_defaults
from headrace.frontend.lora_registry import LoRARegistry
from headrace.frontend.multimodal.checks import (
    check_fits_one_step,
    check_not_truncated,
    out_of_vocab_positions,
    salted,
    with_in_vocab_ids,
)
from headrace.frontend.multimodal.placeholders import Attachment, Prompt
from headrace.frontend.protocol.routing import bootstrap_of, dp_rank_of, prefill_only
from headrace.frontend.request import ChildRequest, GenerationRequest
from headrace.frontend.sampling_params import ParamsBuilder
from headrace.frontend.schemas import ResponseSchemas
from headrace.frontend.stops import StopPattern, compile_stop_regex
from headrace.frontend.tokenizer.token_ids import check_token_ids
from headrace.frontend.tokenizer_bundle import TokenizerBundle

SEED_STRIDE = 0x9E3779B97F4A7C15  # between the samples of one request
NO_TOKENS = SamplingParams(max_new_tokens=0)


class InputProcessor:
    """Safe to call from any thread."""

    def __init__(self, flags: Flags, bundle: TokenizerBundle, engine: EngineInfo, adapters: LoRARegistry) -> None:
        self._flags = flags
        self._bundle = bundle
        self._engine = engine
        self._adapters = adapters
        self._preferred = preferred_sampling(flags)
        self.schemas = ResponseSchemas()
        self._ids = count()
        self._seeds = random.Random(flags.random_seed)
        self._params = ParamsBuilder(bundle, engine)

    def process_inputs(self, requests: Sequence[GenerationRequest], bounded: bool = True) -> list[ChildRequest]:
        """All the samples of the first request, then those of the second, and so on.

        A call from this process need not be `bounded` in size: its caller spends only their own memory.
        """
        self._bundle.check_generates()
        if len({request.sampling.n for request in requests}) > 1:
            raise RequestError("n must be the same for every prompt of a batch.")
        size = self.call_size()
        if bounded:
            size.check_sequences(sum(request.sampling.n for request in requests))
            size.stop_patterns.spend(len({source for each in requests for source in each.sampling.stop_regex}))
        children, compile_once = [], cache(compile_stop_regex)
        fetched = self._bundle.fetch([each.attachments for each in requests])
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
        """The last `num_type1_tokens` tokens have token type 1."""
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
        check_fits_one_step(request.media, self._engine)
        salt, media = salted(request.cache_salt, request.media, self._bundle.open_processor())
        engine_request = EngineRequest(
            id=next(self._ids),
            packed_prompt=packed,
            sampling=NO_TOKENS,
            cache_salt=salt,
            priority=request.priority,
            media=media,
            adapter=self._adapters.resolve(request.adapter),
            num_type1_tokens=num_type1_tokens,
        )
        return ChildRequest(request.rid, request, token_ids, engine_request, [])

    def _pack(self, name: str, prompt: list[int], media: Sequence[MultiModalItem]) -> bytes:
        vocab_size = self._engine.vocab_size
        return check_token_ids(name, with_in_vocab_ids(prompt, media, vocab_size), vocab_size)

    def _child_requests(
        self, request: GenerationRequest, attachments: Sequence[Attachment], compile_stop: Callable[[str], StopPattern]
    ) -> list[ChildRequest]:
        """One child for each of the request's `n` samples."""
        fields, adapter = request.sampling, self._adapters.resolve(request.adapter)
        prompt, media = self._prompt(request, attachments)
        packed = self._pack(request.prompt_field, prompt, media)
        prompt, budget = self._fit_to_context(prompt, fields.max_new_tokens)
        packed = packed[: TOKEN_BYTES * len(prompt)]
        self._check_priority(request)
        constraint = self._params.constraint(request)
        sampling = self._params.sampling(request, budget, constraint is not None)
        extras = self._params.extras(request, len(prompt))
        stop_patterns = [compile_stop(source) for source in fields.stop_regex if source]
        report_every = self._report_every(request)
        self._check_media(request, prompt, media)
        salt, media = salted(request.cache_salt, media, self._bundle.open_processor())
        seed = self._seeds.getrandbits(64) if fields.sampling_seed is None else fields.sampling_seed
        dp_rank = dp_rank_of(request, self._flags)
        bootstrap = request.bootstrap_info and bootstrap_of(request.bootstrap_info, self._flags, packed, salt, media)
        if bootstrap and self._flags.disaggregation_mode == "prefill":
            request, sampling, extras, constraint = prefill_only(request), NO_TOKENS, None, None
        check = None
        if constraint and constraint.kind == "json_schema":
            grammar, check = self.schemas.read(constraint.source, request.strict_schema)
            constraint = replace(constraint, source=grammar)

        children = []
        for index in range(fields.n):
            seeded = replace(sampling, seed=(seed + index * SEED_STRIDE + 2**63) % 2**64 - 2**63)
            engine_request = EngineRequest(
                id=next(self._ids),
                packed_prompt=packed,
                sampling=seeded,
                extras=extras,
                constraint=constraint,
                cache_salt=salt,
                report_every=report_every,
                priority=request.priority,
                media=media,
                adapter=adapter,
                dp_rank=dp_rank,
                bootstrap=bootstrap,
            )
            rid = f"{request.rid}_{index}" if fields.n > 1 else request.rid
            children.append(ChildRequest(rid, request, prompt, engine_request, stop_patterns, check))
        return children

    def _report_every(self, request: GenerationRequest) -> int:
        fields = request.sampling
        if request.stream:
            return fields.stream_interval or self._flags.stream_interval
        # It is the front end that notices a stop string, and that drops all hidden states but the last.
        return int(any(fields.stop) or any(fields.stop_regex) or request.hidden_states == "last")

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
            prompt = self._bundle.tokenizer(request.prompt_field).fit(prompt, cut)
        if attachments:
            return self._bundle.bind(prompt, attachments)
        if isinstance(prompt, str):
            prompt = self._bundle.tokenizer(request.prompt_field).encode(prompt, request.add_special_tokens)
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


def refuse_truncation(prompts: Sequence[list[int]], most: int | None) -> None:
    """For a model that generates, `truncate_prompt_tokens` passes only where it would cut nothing."""
    if most is not None and 0 < most < (longest := max(map(len, prompts))):
        raise RequestError(
            f"truncate_prompt_tokens is {most}, but a prompt has {longest} tokens, and this route cuts none."
        )
