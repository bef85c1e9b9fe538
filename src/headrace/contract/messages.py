"""Messages between the front end and the engine core, within a process or over a socket."""

from typing import Any, Literal

from msgspec import Struct

from headrace.config.pooling import Pooling
from headrace.config.server_args import Flags
from headrace.contract.control import AnyControlCall
from headrace.contract.extras import Extras, ExtrasQuery
from headrace.contract.kv_transfer import Bootstrap
from headrace.contract.multimodal import MultiModalItem
from headrace.contract.sampling import Constraint, SamplingParams

TOKEN_BYTES = 4  # in a packed prompt


class EngineConfig(Struct, frozen=True, kw_only=True):
    """What an engine is built from."""

    flags: Flags
    model_folder: str
    tokenizer_folder: str
    vocab_size: int
    eos_ids: list[int]
    thinking: tuple[list[int], list[int]] | None  # the tokens that open and close the model's reasoning
    pooling: Pooling | None = None
    takes_media: bool = False
    engines_on_node: int = 1  # engines on this node, this one included


class EngineRequest(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    id: int  # made by the front end, and never used twice
    packed_prompt: bytes  # int32, so that the engine spends no time on converting it
    sampling: SamplingParams
    extras: ExtrasQuery | None = None
    constraint: Constraint | None = None
    cache_salt: str = ""  # requests share cached pages only if their salts are equal
    report_every: int = 0  # the stream interval, in output tokens; 0 sends output only at the end
    priority: int = 0  # larger runs first
    media: tuple[MultiModalItem, ...] = ()  # in the prompt's order
    adapter: str | None = None  # the LoRA's name
    dp_rank: int | None = None  # where it must run: replica * attn_dp_size + attn_dp_rank
    bootstrap: Bootstrap | None = None  # set under PD disaggregation
    num_type1_tokens: int = 0  # the prompt's last, with BERT's token type 1; an encoder has no prefix cache to salt


class Abort(Struct, frozen=True, tag=True):
    id: int


class ControlRequest(Struct, frozen=True, tag=True):
    """Runs a control call, and asks for a `ControlResponse` with the same id."""

    id: int
    call: AnyControlCall


class Stop(Struct, frozen=True, tag=True):
    """Ends the loop."""


Command = EngineRequest | Abort | ControlRequest | Stop


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "abort"]
    message: str | None = None
    status: int | None = None  # the HTTP status of an abort that the user did not ask for


class SpecStats(Struct, frozen=True, array_like=True, gc=False):
    steps: int = 0  # verify steps, even with no drafts: every step that sampled, except a request's first
    proposed: int = 0
    accepted: int = 0

    def plus(self, proposed: int, accepted: int) -> "SpecStats":
        return SpecStats(self.steps + 1, self.proposed + proposed, self.accepted + accepted)


class RequestTimes(Struct, frozen=True, array_like=True, gc=False):
    """Seconds before the output was made, so that the two processes need no common clock."""

    admission: float
    first_token: float


class RequestOutput(Struct, frozen=True, kw_only=True, array_like=True, gc=False):
    """What is new in one request since its last output."""

    id: int
    tokens: list[int]
    extras: Extras | None = None
    cached_tokens: int = 0
    preemptions: int = 0
    finish: Finish | None = None
    drafts: SpecStats | None = None  # cumulative, if there is a drafter
    host_tokens: int = 0  # those of `cached_tokens` that were loaded from the host cache
    ages: RequestTimes | None = None  # sent with the first token


class ControlResponse(Struct, frozen=True):
    """The call's result, or why it failed."""

    id: int
    result: Any = None
    error: str | None = None


class EngineState(Struct, frozen=True):
    weight_version: str | None = None  # None while it is still --weight-version
    paused: bool = False  # by a control call


class EngineOutputs(Struct, frozen=True, kw_only=True, tag=True):
    """Sent at most once a step. An empty one is a heartbeat."""

    outputs: list[RequestOutput] = []
    replies: list[ControlResponse] = []
    num_running: int | None = None  # the number of running requests, if others are waiting
    engine_state: EngineState | None = None  # set if it has changed; the change came after these outputs


class EngineInfo(Struct, frozen=True, kw_only=True, tag=True):
    """Sent once the engine is ready, with the settings that it resolved."""

    device: str
    dtype: str
    kernels: str
    vocab_size: int
    hidden_size: int
    routed_experts: int  # for one token, summed over all layers
    logits_processors: list[str]
    context_length: int
    page_size: int
    max_total_tokens: int
    max_running_requests: int
    chunked_prefill_size: int
    whole_media: bool = False  # a multimodal item's tokens must fit in one step
    adapters: dict[str, str] = {}  # LoRA paths, by name
    disaggregation_bootstrap_port: int = 0


class EngineDead(Struct, frozen=True, tag=True):
    """The engine's last message, after a fatal error."""

    message: str


Event = EngineInfo | EngineOutputs | EngineDead
