"""The scheduler's state of one request: its status, its tokens, and how many of them are scheduled."""

import time
from array import array
from collections.abc import Hashable, Sequence
from copy import copy
from enum import IntEnum, auto

from headrace.config.lora import LoRAAdapter
from headrace.contract.cross_attention import EncoderLayout, EncoderSequence
from headrace.contract.extras import Extras
from headrace.contract.kv_cache import EngineLimits
from headrace.contract.messages import EngineRequest, Finish, RequestOutput
from headrace.contract.step import LengthScaling
from headrace.scheduler.output_state import OutputState
from headrace.scheduler.spec_state import SpecState


class RequestStatus(IntEnum):
    """A plain request goes from `WAITING` to `RUNNING` to `FINISHED`."""

    DEFERRED = auto()  # it arrived during a pause or a weight update
    PENDING = auto()  # it waits for its grammar, the multimodal encoder or remote KV
    WAITING = auto()  # in the scheduler's queue
    RUNNING = auto()  # it has a slot and pages
    PREEMPTED = auto()  # in the queue again
    FINISHED = auto()  # its last output is made, though it keeps its slot while a step of its own is in flight


class Request:
    def __init__(self, request: EngineRequest) -> None:
        # As it arrived.
        self.id = request.id
        self.sampling = request.sampling
        self.extras = request.extras
        self.constraint = request.constraint
        self.bootstrap = request.bootstrap
        self.priority = request.priority
        self.num_type1_tokens = request.num_type1_tokens
        self.adapter_name = request.adapter

        # Settled by the time that it is queued.
        self.dp_rank = request.dp_rank
        self.media = request.media
        self.adapter: LoRAAdapter | None = None
        self.salts: dict[int, Hashable] = {0: request.cache_salt}
        self.unsplittable_spans: Sequence[range] = ()  # positions that must be computed in one step
        self.encoder_sequences: Sequence[EncoderSequence] = ()  # what it cross-attends to

        # Its tokens.
        self.tokens = array("i", request.packed_prompt)  # the prompt and the output so far, without steps in flight
        self.prompt_length = len(self.tokens)
        # Even a request for no tokens samples once, for the logprobs of what would come next.
        self.max_length = self.prompt_length + max(1, request.sampling.max_new_tokens)
        self.stop_length = self.max_length  # no step goes further: here it ends, or its RoPE is rescaled
        self.rope_length = 0

        # Its progress.
        self.status = RequestStatus.WAITING
        self.finish: Finish | None = None
        self.passed_over = 0  # times that a later arrival was admitted first
        self.last_step = 0  # the id of the newest step that has a row for it
        self.num_scheduled_tokens = 0  # an upper bound on the computed tokens, once the steps in flight finish
        self.num_output_placeholders = 0  # an upper bound on the tokens that those steps will add
        # The first position whose extras are not yet scheduled.
        self.extras_from = self.extras.first_position(self.prompt_length) if self.extras else self.prompt_length - 1
        self.spec = SpecState()
        self.output = OutputState(report_every=request.report_every, num_reported=self.prompt_length)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: not the last, nor any whose extras are still wanted."""
        return self.extras_from if self.extras_from < self.prompt_length - 1 else len(self.tokens) - 1

    @property
    def decoding(self) -> bool:
        """Whether it needs another step, and only for its newest token."""
        length = len(self.tokens) + self.num_output_placeholders
        return self.finish is None and self.num_scheduled_tokens + 1 == length < self.stop_length

    @property
    def unreported(self) -> int:
        return len(self.tokens) - self.output.num_reported

    @property
    def report_due(self) -> bool:
        return self.finish is not None or 0 < self.output.report_every <= self.unreported

    def clone(self) -> "Request":
        """A copy of a request that has yet to be prepared, which can be prepared apart from it."""
        twin = copy(self)
        twin.tokens, twin.salts = copy(self.tokens), copy(self.salts)
        return twin

    def set_adapter(self, adapter: LoRAAdapter) -> None:
        """Sets its LoRA. The cache salt is the adapter's digest, so the name does not matter."""
        self.adapter = adapter
        self.salts[0] = (self.salts[0], adapter.digest)

    def mark_spans(self, capacity: EngineLimits, whole_media: bool) -> None:
        """Salts the pages where multimodal items start, and marks the spans that chunked prefill may not split."""
        for item in self.media:
            page = item.span.start // capacity.page_size
            self.salts[page] = (self.salts.get(page), item.span.start, item.key)
        if capacity.disable_chunking:
            self.unsplittable_spans = [range(self.prompt_length)]
        elif whole_media:
            self.unsplittable_spans = [item.span for item in self.media]

    def lay_out_encoder_outputs(self, capacity: EngineLimits) -> Finish | None:
        """For a model with cross-attention. Returns an error if they could never fit in the cache."""
        self.encoder_sequences = EncoderLayout.of(self.media, capacity.page_size).sequences
        needed = self.encoder_sequences[-1].pages.stop
        if needed <= capacity.cross_pages:
            return None
        return Finish(
            "abort",
            f"The prompt's {len(self.media)} {self.media[0].modality}s need {needed} pages of the cross-attention KV "
            f"cache, which has {capacity.cross_pages}. Send fewer, or free memory with a lower --context-length.",
            400,
        )

    def scale_rope(self, scaling: LengthScaling) -> None:
        """Its tokens so far count as the prompt. It must hold no pages, and its other salts must be settled."""
        self.rope_length = scaling.rope_length(len(self.tokens))
        self.stop_length = self.max_length
        if self.rope_length:
            self.salts[0] = (self.salts[0], self.rope_length)
        elif scaling.recomputes:
            self.stop_length = min(self.max_length, scaling.original + 1)

    def chunk(self, start: int, count: int, budget: int) -> int:
        """Adjusts a chunk of `count` tokens from `start` so that it splits no span: 0 if `budget` is too small."""
        for span in self.unsplittable_spans:
            if span.start < start + count < span.stop:
                return span.stop - start if span.stop - start <= budget else max(0, span.start - start)
        return count

    def drafts_wanted(self, allowed: int) -> int:
        """How many drafts to verify after its last token, if `allowed` of the drafter's are worth it."""
        spec = self.spec
        # The quality of an in-flight step's drafts is not known yet, so go by the last ones.
        if self.num_output_placeholders and spec.num_valid_drafts != 0:
            ready = spec.proposed
        else:
            ready = spec.num_valid_drafts or 0
        wanted = len(spec.jump_forward_tokens) or min(allowed, ready)
        return min(wanted, self.stop_length - len(self.tokens) - self.num_output_placeholders - 1)

    def append_output(self, tokens: Sequence[int], extras: Extras | None) -> None:
        """Appends output tokens one at a time, so that accepted drafts never run past a stop."""
        if not self.output.first_token_at and tokens:
            self.output.first_token_at = time.monotonic()
        unused = len(tokens)
        for token in tokens:
            unused -= 1
            if self.sampling.max_new_tokens == 0:
                self.finish = Finish("length")
                break
            self.tokens.append(token)
            if token in self.sampling.stop_ids:
                self.finish = Finish("stop")
                break
            if len(self.tokens) == self.max_length:
                self.finish = Finish("length")
                break
        if extras:
            extras.drop_last(unused)
            self.output.add_extras(extras)

    def take_output(self) -> RequestOutput:
        """What is new since its last output."""
        state = self.output
        is_first = state.num_reported == self.prompt_length and state.first_token_at > 0
        output = RequestOutput(
            id=self.id,
            tokens=self.tokens[state.num_reported :].tolist(),
            extras=state.extras,
            cached_tokens=state.cached_tokens,
            preemptions=state.preemptions,
            finish=self.finish,
            drafts=self.spec.verified if self.spec.verified.steps else None,
            host_tokens=state.host_tokens,
            ages=state.ages() if is_first else None,
        )
        state.num_reported, state.extras = len(self.tokens), None
        return output
