"""Turns a request's options into the engine's terms: its `SamplingParams`, `Constraint` and `ExtrasQuery`."""

import os

from msgspec.structs import replace

from headrace.contract.extras import ExtrasQuery
from headrace.contract.messages import EngineInfo
from headrace.contract.sampling import Constraint, LogprobQuery, SamplingParams
from headrace.errors import RequestError
from headrace.frontend.logits_processors import choose_processors
from headrace.frontend.protocol.fields import SamplingFields
from headrace.frontend.protocol.structural_tag import structural_grammar
from headrace.frontend.request import GenerationRequest
from headrace.frontend.tokenizer.token_ids import check_token_ids
from headrace.frontend.tokenizer_bundle import TokenizerBundle

GREEDY_BELOW = 1e-6
LARGEST = 1e20  # a bias, penalty or temperature beyond this changes nothing more, and could overflow float32
ORIGINAL_LOGPROB_VARIABLES = ("SGLANG_RETURN_ORIGINAL_LOGPROB", "RETURN_ORIGINAL_LOGPROB")
SAME_NAMED = tuple(name for name in SamplingParams.__struct_fields__ if name in SamplingFields.model_fields)


class ParamsBuilder:
    """Each method refuses what this model or server cannot do."""

    def __init__(self, bundle: TokenizerBundle, engine: EngineInfo) -> None:
        self._bundle = bundle
        self._engine = engine
        settings = (os.environ.get(name, "").lower() for name in ORIGINAL_LOGPROB_VARIABLES)
        self._original_logprobs = any(setting in ("1", "true", "yes") for setting in settings)

    def sampling(self, request: GenerationRequest, max_new_tokens: int, constrained: bool) -> SamplingParams:
        """A field that both `SamplingFields` and `SamplingParams` have is copied, unless it is listed here."""
        fields = request.sampling
        check_sampling(fields, self._bundle)
        stop_ids = frozenset() if fields.ignore_eos else self._bundle.eos_ids.union(fields.stop_token_ids)
        if constrained:  # a complete grammar allows nothing but EOS, so that ends the output even under ignore_eos
            stop_ids |= self._bundle.eos_ids
        processors = choose_processors(request, self._bundle, self._engine.logits_processors)
        return replace(
            SamplingParams(**{name: getattr(fields, name) for name in SAME_NAMED}),
            max_new_tokens=max_new_tokens,
            temperature=0.0 if fields.temperature < GREEDY_BELOW else min(fields.temperature, LARGEST),
            top_k=fields.top_k if 0 < fields.top_k < self._engine.vocab_size else 0,
            repetition_penalty=max(1 / LARGEST, min(fields.repetition_penalty, LARGEST)),
            logit_bias=tuple((token, max(-LARGEST, min(bias, LARGEST))) for token, bias in fields.logit_bias.items()),
            stop_ids=stop_ids,
            processors=processors.names,
            processor_params=processors.params,
        )

    def constraint(self, request: GenerationRequest) -> Constraint | None:
        fields, chat = request.sampling, request.chat
        tool_grammar = chat.tool_grammar if chat else None
        if not fields.constraints and tool_grammar is None:
            return None
        name = next(iter(fields.constraints), "tools")
        tokenizer = self._bundle.tokenizer(name)
        if not self._bundle.eos_ids:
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

    def extras(self, request: GenerationRequest, prompt_length: int) -> ExtrasQuery | None:
        if request.logprobs is None and not request.hidden_states and request.experts_from is None:
            return None
        logprobs = self._logprobs(request, prompt_length)
        last = prompt_length - 1
        hidden_states_from = routed_experts_from = None
        if request.hidden_states:
            hidden_states_from = last if request.hidden_states == "last" else 0
        if (first := request.experts_from) is not None:
            if not self._engine.routed_experts:
                raise RequestError("return_routed_experts needs a model with experts, and this one has none.")
            if first > prompt_length:
                raise RequestError(f"routed_experts_start_len is {first}, but the prompt has {prompt_length} tokens.")
            routed_experts_from = min(first, last)
        return ExtrasQuery(
            logprobs=logprobs, hidden_states_from=hidden_states_from, routed_experts_from=routed_experts_from
        )

    def _logprobs(self, request: GenerationRequest, prompt_length: int) -> LogprobQuery | None:
        if request.logprobs is None:
            return None
        top, token_ids, start = request.logprobs
        check_token_ids("token_ids_logprob", token_ids, self._engine.vocab_size)
        if start > prompt_length:
            raise RequestError(f"logprob_start_len is {start}, but the prompt has {prompt_length} tokens.")
        original = request.sampling.return_original_logprob
        return LogprobQuery(
            top=min(top, self._engine.vocab_size),
            token_ids=tuple(token_ids),
            prompt_from=start + 1 if 0 <= start < prompt_length else None,
            original=self._original_logprobs if original is None else original,
        )


def check_sampling(fields: SamplingFields, bundle: TokenizerBundle) -> None:
    """Its token ids must be in the vocabulary, and its stops need the tokenizer."""
    for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
        if token_ids := getattr(fields, name):
            check_token_ids(name, token_ids, bundle.engine_config.vocab_size)
    if any(fields.stop) or any(fields.stop_regex):
        bundle.tokenizer("stop" if any(fields.stop) else "stop_regex")
