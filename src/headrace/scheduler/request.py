"""The scheduler's state of one request: its tokens, and how many of them are scheduled."""

import time
from array import array
from collections.abc import Hashable, Sequence

from headrace.config.lora import LoRAAdapter
from headrace.contract.extras import Extras
from headrace.contract.kv_cache import EngineLimits
from headrace.contract.messages import EngineRequest, Finish, RequestOutput, RequestTimes, SpecStats
from headrace.contract.step import LengthScaling
from headrace.scheduler.spec_acceptance import Acceptance


class Request:
    def __init__(self, request: EngineRequest) -> None:
        self.id = request.id
        self.sampling = request.sampling
        self.extras = request.extras
        self.num_type1_tokens = request.num_type1_tokens
        self.media = request.media
        self.adapter_name = request.adapter
        self.adapter: LoRAAdapter | None = None
        self.salts: dict[int, Hashable] = {0: request.cache_salt}
        self.unsplittable_spans: list[range] = []  # positions that must be computed in one step
        self.priority = request.priority
        self.tokens = array("i", request.packed_prompt)  # the prompt and the output so far, without steps in flight
        self.prompt_length = len(self.tokens)
        # Even a request for no tokens samples once, for the logprobs of what would come next.
        self.max_length = self.prompt_length + max(1, request.sampling.max_new_tokens)
        self.stop_length = self.max_length  # no step goes further: here it ends, or its RoPE is rescaled
        self.rope_length = 0

        self.num_scheduled_tokens = 0  # an upper bound on the computed tokens, once the steps in flight finish
        self.num_output_placeholders = 0  # an upper bound on the tokens that those steps will add
        self.steps_in_flight = 0
        self.drafts: list[int] = []  # what follows `tokens` on the device
        self.num_valid_drafts: int | None = None  # how many of those are worth verifying, if it has any
        self.proposed = 0  # how many its newest step was told to draft
        self.acceptance = Acceptance()
        self.verified = SpecStats()
        self.jump_forward_tokens: list[int] = []  # what its grammar forces after the steps in flight
        self.finish: Finish | None = None

        self.cached_tokens = 0
        self.host_tokens = 0
        self.restored: set[int] = set()  # the indices of the pages that were loaded from the host for it
        self.preemptions = 0
        self.passed_over = 0  # times that a later arrival was admitted first
        # The first position whose extras are not yet scheduled.
        self.extras_from = self.extras.first_position(self.prompt_length) if self.extras else self.prompt_length - 1

        self._admitted_at = 0.0
        self._first_token_at = 0.0
        self._report_every = request.report_every
        self._reported = self.prompt_length
        self._unreported_extras: Extras | None = None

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
        return len(self.tokens) - self._reported

    @property
    def report_due(self) -> bool:
        return self.finish is not None or 0 < self._report_every <= self.unreported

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

    def scale_rope(self, scaling: LengthScaling) -> None:
        """Its tokens so far count as the prompt. It must hold no pages, and its other salts must be settled."""
        self.rope_length = scaling.rope_length(len(self.tokens))
        self.stop_length = self.max_length
        if self.rope_length:
            self.salts[0] = (self.salts[0], self.rope_length)
        elif scaling.recomputes:
            self.stop_length = min(self.max_length, scaling.original + 1)

    def admit(self, host_tokens: int) -> None:
        """Records the first admission, when every scheduled token is a cache hit."""
        self.cached_tokens, self.host_tokens = self.num_scheduled_tokens, host_tokens
        self._admitted_at = time.monotonic()

    def chunk(self, start: int, count: int, budget: int) -> int:
        """Adjusts a chunk of `count` tokens from `start` so that it splits no span: 0 if `budget` is too small."""
        for span in self.unsplittable_spans:
            if span.start < start + count < span.stop:
                return span.stop - start if span.stop - start <= budget else max(0, span.start - start)
        return count

    def drafts_wanted(self, allowed: int) -> int:
        """How many drafts to verify after its last token, if `allowed` of the drafter's are worth it."""
        # The quality of an in-flight step's drafts is not known yet, so go by the last ones.
        if self.num_output_placeholders and self.num_valid_drafts != 0:
            ready = self.proposed
        else:
            ready = self.num_valid_drafts or 0
        wanted = len(self.jump_forward_tokens) or min(allowed, ready)
        return min(wanted, self.stop_length - len(self.tokens) - self.num_output_placeholders - 1)

    def append_output(self, tokens: Sequence[int], extras: Extras | None) -> None:
        """Appends output tokens one at a time, so that accepted drafts never run past a stop."""
        if not self._first_token_at and tokens:
            self._first_token_at = time.monotonic()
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
            if self._unreported_extras:
                self._unreported_extras.extend(extras)
            else:
                self._unreported_extras = extras

    def report(self) -> RequestOutput:
        ages = None
        if self._reported == self.prompt_length and self._first_token_at:
            now = time.monotonic()
            ages = RequestTimes(now - self._admitted_at, now - self._first_token_at)
        output = RequestOutput(
            id=self.id,
            tokens=self.tokens[self._reported :].tolist(),
            extras=self._unreported_extras,
            cached_tokens=self.cached_tokens,
            preemptions=self.preemptions,
            finish=self.finish,
            drafts=self.verified if self.verified.steps else None,
            host_tokens=self.host_tokens,
            ages=ages,
        )
        self._reported = len(self.tokens)
        self._unreported_extras = None
        return output
