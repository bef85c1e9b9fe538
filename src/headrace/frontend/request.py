"""The internal request types that every route and `Engine` convert to."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.contract.messages import EngineRequest
from headrace.contract.multimodal import MultiModalItem
from headrace.frontend.chat.prompt import ChatOutput
from headrace.frontend.lora_registry import LoRAChoice
from headrace.frontend.multimodal.placeholders import Attachment
from headrace.frontend.protocol.fields import HiddenStates, SamplingFields
from headrace.frontend.schemas import ReplyCheck
from headrace.frontend.stops import StopPattern


class Logprobs(NamedTuple):
    top: int = 0
    token_ids: Sequence[int] = ()
    start: int = -1  # the first prompt position to list; -1 is none


class BootstrapInfo(NamedTuple):
    host: str
    port: int
    room: int


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    prompt: str | list[int]
    sampling: SamplingFields
    prompt_field: str  # what the caller calls the prompt, for error messages
    takes_preferred: bool = False  # --preferred-sampling-params fills the unset sampling fields
    add_special_tokens: bool = True  # to a prompt of text
    strict_schema: bool = False  # a `json_schema` that a grammar cannot enforce in full is refused
    stream: bool = False
    measured: bool = True  # it counts in the metrics
    logged: bool = True
    logprobs: Logprobs | None = None
    cache_partition: tuple[str, ...] = ()
    rid: str = field(default_factory=lambda: uuid.uuid4().hex)
    priority: int = 0
    processors: tuple[str, ...] = ()
    hidden_states: HiddenStates = False
    experts_from: int | None = None  # the first position whose routed experts are wanted
    chat: ChatOutput | None = None
    attachments: Sequence[Attachment] = ()  # for the prompt's markers
    media: tuple[MultiModalItem, ...] = ()  # instead, if the placeholders are already expanded
    adapter: LoRAChoice = field(default_factory=LoRAChoice)
    dp_rank: int | None = None
    bootstrap_info: BootstrapInfo | None = None  # pairs the two halves in PD disaggregation

    @property
    def cache_salt(self) -> str:
        return ascii(self.cache_partition) if any(self.cache_partition) else ""


class ChildRequest(NamedTuple):
    """One of a request's `n` samples, validated and ready for the engine."""

    rid: str
    request: GenerationRequest
    prompt: list[int]  # as the model gets it
    engine_request: EngineRequest
    stop_patterns: list[StopPattern]
    check: ReplyCheck | None = None  # of the finished answer


def processor_names(given: str | list[Any] | None) -> tuple[str, ...]:
    """From `custom_logit_processor`."""
    return tuple(name for name in (given if isinstance(given, list) else [given]) if name)
