"""Gives each running request a slot, and in each step a row of tokens and the pages for them."""

from headrace.contract.kv_cache import CrossAttentionGroup, EngineLimits
from headrace.contract.step import NewRequest, PageTableUpdate
from headrace.kv_cache import KVCacheManager, RequestPages
from headrace.scheduler.batch import Allocation, BatchBuilder
from headrace.scheduler.lora_slots import LoRASlots
from headrace.scheduler.priorities import outranks_last
from headrace.scheduler.request import Request


class Allocator:
    def __init__(self, capacity: EngineLimits, cache: KVCacheManager, lora_slots: LoRASlots) -> None:
        self.running: dict[Request, Allocation] = {}  # by priority, then oldest first
        self._context = capacity.context
        self._cross_group = capacity.index(CrossAttentionGroup())
        self._cache = cache
        self._lora_slots = lora_slots
        self._free_slots = list(reversed(range(capacity.slots)))
        self._finished_slots: list[int] = []

    def allocate(self, builder: BatchBuilder, request: Request, request_pages: RequestPages) -> None:
        """Gives an admitted request a slot and its first row. `request_pages` holds its cached prefix."""
        slot = self._free_slots.pop()
        allocation = Allocation(slot, request_pages)
        self._add_running(request, allocation)
        request.num_scheduled_tokens = request_pages.length * self._cache.page_size
        builder.new_requests.append(
            NewRequest(
                slot=slot,
                packed_tokens=request.tokens.tobytes(),
                prompt_length=request.prompt_length,
                computed=request.num_scheduled_tokens,
                sampling=request.sampling,
                extras=request.extras,
                media=request.media,
                adapter=self._lora_slots.claim(request.adapter),
                rope_length=request.rope_length,
                num_type1_tokens=request.num_type1_tokens,
                encoder_writes=self._allocate_encoder_pages(builder, allocation),
            )
        )
        if request_pages.length:
            for group, first in enumerate(request_pages.first):
                builder.page_table_updates.append(PageTableUpdate(group, slot, first, request_pages.held(group)))
        has_pages = self.add_row(builder, request, allocation, builder.budget)
        assert has_pages, "admission checked that the pages are available"

    def add_row(self, builder: BatchBuilder, request: Request, allocation: Allocation, budget: int) -> bool:
        """Adds a row with as many of the request's tokens as `budget` allows. Returns False if pages are lacking."""
        start = request.num_scheduled_tokens
        count = uncomputed = len(request.tokens) + request.num_output_placeholders - start
        if count > 1:
            count = builder.prefill_budget.grant(start, min(count, budget))
        if request.unsplittable_spans:
            count = request.chunk(start, count, budget)
            if not count:
                builder.closed = True  # or new requests could starve it of budget for ever
                return True

        end, samples, drafts, proposed = start + count, 0, 0, 0
        if count == uncomputed:
            samples = 1
            drafts, proposed = builder.drafts_for(request, budget - count, self._context - end)

        covered, lookahead = allocation.request_pages.length * self._cache.page_size, drafts + proposed
        if end + lookahead > covered and not self._grow(builder, request, allocation, end + lookahead, lookahead):
            drafts = proposed = 0  # they are not worth a preemption
            if end > covered and not self._grow(builder, request, allocation, end, 0):
                return False

        builder.add(request, allocation.slot, count + drafts, samples + drafts, proposed)
        if count + drafts > 1:  # a lone token can wait until the request next takes a page
            # Inserted before they are computed: even a later row of this step reads them only once they are written.
            self._insert(request, allocation.request_pages)
        return True

    def free(self, request: Request) -> None:
        """The only function that frees a slot and its pages."""
        slot, request_pages = self.running.pop(request)
        self._insert(request, request_pages)
        self._cache.release(request_pages)
        self._free_slots.append(slot)
        self._lora_slots.release(request.adapter)
        if request.media:
            self._finished_slots.append(slot)

    def take_finished_slots(self) -> list[int]:
        """The slots that multimodal requests have left since the last step."""
        slots, self._finished_slots = self._finished_slots, []
        return slots

    def _add_running(self, request: Request, allocation: Allocation) -> None:
        behind = []
        while outranks_last(request.priority, self.running):
            behind.append(self.running.popitem())
        self.running[request] = allocation
        self.running.update(reversed(behind))

    def _allocate_encoder_pages(self, builder: BatchBuilder, allocation: Allocation) -> dict[int, int]:
        """Returns `NewRequest.encoder_writes`."""
        writes = {}
        for held in allocation.request_pages.encoder:
            first, cached = held.sequence.pages.start, len(held.pages)
            if cached < len(held.sequence.pages):
                writes[first] = cached * self._cache.page_size
                self._cache.cross_attention.allocate(held)
            builder.page_table_updates.append(PageTableUpdate(self._cross_group, allocation.slot, first, held.pages))
        return writes

    def _grow(self, builder: BatchBuilder, request: Request, allocation: Allocation, tokens: int, drafts: int) -> bool:
        slot, request_pages = allocation
        # The device does steps in order, so no later step can write a page that an earlier one has yet to read.
        self._insert(request, request_pages)
        next_start = min(request.num_scheduled_tokens, len(request.tokens))  # its next row starts no earlier
        self._cache.free_out_of_window(request_pages, next_start)
        first = request_pages.length
        if not self._cache.grow(request_pages, tokens, drafts):
            return False
        for group, pages in enumerate(request_pages.pages):
            builder.page_table_updates.append(PageTableUpdate(group, slot, first, pages[first:]))
        return True

    def _insert(self, request: Request, request_pages: RequestPages) -> None:
        """Inserts in the radix tree the full pages whose tokens are both known and scheduled."""
        self._cache.insert(request_pages, request.tokens, min(request.num_scheduled_tokens, len(request.tokens)))
