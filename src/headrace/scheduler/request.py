"""A request is a list of tokens, and how many of them are computed."""

import time
from array import array
from collections.abc import Hashable, Sequence

from headrace.config.lora import LoRAAdapter
from headrace.contract.kv_cache import EngineLimits
from headrace.contract.messages import EngineRequest, Finish, RequestOutput, RequestTimes, SpecStats
from headrace.contract.sampling import Logprob
from headrace.contract.step import LengthScaling
from headrace.scheduler.spec_acceptance import Acceptance


class Request:
    def __init__(self, submit: EngineRequest) -> None:
        self.id = submit.id
        self.sampling = submit.sampling
        self.logprobs = submit.logprobs
        self.media = submit.media
        self.adapter_name = submit.adapter
        self.adapter: LoRAAdapter | None = None
        self.salts: dict[int, Hashable] = {0: submit.cache_salt}
        self.uncut: list[range] = []  # positions that must be computed in one step
        self.priority = submit.priority
        self.tokens = array("i", submit.packed_prompt)  # the committed ones
        self.prompt_length = len(self.tokens)
        # Even a request for no tokens samples once, for the logprobs of what would come next.
        self.max_length = self.prompt_length + max(1, submit.sampling.max_new_tokens)
        self.stop_length = self.max_length  # no step goes further: here it ends, or its RoPE is scaled anew
        self.rope_length = 0

        self.num_scheduled_tokens = 0  # at most this many are computed, once the steps in flight retire
        self.num_output_placeholders = 0  # at most this many tokens will those steps add
        self.steps_in_flight = 0
        self.drafts: list[int] = []  # what follows `tokens` on the device
        self.num_valid_drafts: int | None = None  # how many of those are worth verifying, if it has any
        self.proposed = 0  # how many its newest step was told to draft
        self.acceptance = Acceptance()
        self.verified = SpecStats()
        self.forced: list[int] = []  # what its grammar says must come after the steps in flight
        self.finish: Finish | None = None

        self.cached_tokens = 0
        self.host_tokens = 0
        self.restored: set[int] = set()  # the places of the pages that came back from the host for it
        self.preemptions = 0
        self.passed_over = 0  # times that a later arrival was admitted first
        # The first position whose prediction of the prompt's next token is not yet planned to be scored.
        prompt_from = submit.logprobs.prompt_from if submit.logprobs else None
        self.score_from = (prompt_from or self.prompt_length) - 1

        self._admitted_at = 0.0
        self._first_token_at = 0.0
        self._report_every = submit.report_every
        self._reported = self.prompt_length
        self._scores: list[Logprob] = []
        self._prompt_scores: list[Logprob] = []

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: not the last, nor any whose logits are still wanted."""
        return self.score_from if self.score_from < self.prompt_length - 1 else len(self.tokens) - 1

    @property
    def decoding(self) -> bool:
        """It wants another step, and only for its newest token."""
        length = len(self.tokens) + self.num_output_placeholders
        return self.finish is None and self.num_scheduled_tokens + 1 == length < self.stop_length

    @property
    def unreported(self) -> int:
        return len(self.tokens) - self._reported

    @property
    def report_due(self) -> bool:
        return self.finish is not None or 0 < self._report_every <= self.unreported

    def adopt(self, adapter: LoRAAdapter) -> None:
        """All its pages depend on the adapter's content, whatever that is called."""
        self.adapter = adapter
        self.salts[0] = (self.salts[0], adapter.digest)

    def divide(self, capacity: EngineLimits, whole_media: bool) -> None:
        """Notes which pages depend on media, and where no chunk may end."""
        for mm_item in self.media:
            page = mm_item.span.start // capacity.page_size
            self.salts[page] = (self.salts.get(page), mm_item.span.start, mm_item.key)
        if capacity.disable_chunking:
            self.uncut = [range(self.prompt_length)]
        elif whole_media:
            self.uncut = [mm_item.span for mm_item in self.media]

    def scale_rope(self, scaling: LengthScaling) -> None:
        """Its tokens so far count as the prompt. It must hold no pages, and its other salts must be settled."""
        self.rope_length = scaling.rope_length(len(self.tokens))
        self.stop_length = self.max_length
        if self.rope_length:
            self.salts[0] = (self.salts[0], self.rope_length)
        elif scaling.recomputes:
            self.stop_length = min(self.max_length, scaling.original + 1)

    def admit(self, host_tokens: int) -> None:
        """It has its first seat, and all that is planned came from the cache."""
        self.cached_tokens, self.host_tokens = self.num_scheduled_tokens, host_tokens
        self._admitted_at = time.monotonic()

    def chunk(self, start: int, count: int, budget: int) -> int:
        """`count` tokens from `start` on, or as near to that as may be computed alone: 0 if `budget` is too small."""
        for span in self.uncut:
            if span.start < start + count < span.stop:
                return span.stop - start if span.stop - start <= budget else max(0, span.start - start)
        return count

    def drafts_wanted(self, allowed: int) -> int:
        """How many to verify after its last token, if so many of the drafter's are worth it."""
        # How good the drafts of a step in flight are is not known yet, so the last ones must tell.
        ready = (
            self.proposed if self.num_output_placeholders and self.num_valid_drafts != 0 else self.num_valid_drafts or 0
        )
        wanted = len(self.forced) or min(allowed, ready)
        return min(wanted, self.stop_length - len(self.tokens) - self.num_output_placeholders - 1)

    def commit(self, tokens: Sequence[int], scores: list[Logprob] | None, prompt_scores: list[Logprob] | None) -> None:
        """Takes tokens one at a time, so that accepted drafts never run past a stop."""
        if prompt_scores:
            self._prompt_scores += prompt_scores
        if not self._first_token_at and tokens:
            self._first_token_at = time.monotonic()
        for index, token in enumerate(tokens):
            if scores:
                self._scores.append(scores[index])
            if self.sampling.max_new_tokens == 0:
                self.finish = Finish("length")
                return
            self.tokens.append(token)
            if token in self.sampling.stop_ids:
                self.finish = Finish("stop")
                return
            if len(self.tokens) == self.max_length:
                self.finish = Finish("length")
                return

    def report(self) -> RequestOutput:
        tokens = self.tokens[self._reported :].tolist()
        counts, drafts = (self.cached_tokens, self.preemptions), self.verified if self.verified.steps else None
        scores = (self._scores, self._prompt_scores)
        ages = None
        if self._reported == self.prompt_length and self._first_token_at:
            now = time.monotonic()
            ages = RequestTimes(now - self._admitted_at, now - self._first_token_at)
        output = RequestOutput(self.id, tokens, *scores, *counts, self.finish, drafts, self.host_tokens, ages)
        self._reported = len(self.tokens)
        if self.logprobs:
            self._scores, self._prompt_scores = [], []
        return output
