"""KV cache groups, and the engine limits that the scheduler and the runner agree on.

Layers whose specs name equal groups share a page pool, a page table and a retention policy.
"""

from collections.abc import Iterable

from msgspec import Struct

NULL_PAGE = 0
"""No request ever holds this page, so the padding in a batch can write to it."""

RECURRENT_CHUNK = 16  # with recurrent layers, the page size is a multiple of this
RESUMING_PAGES = 2  # the pages that a row needs to resume a state


class FullGroup(Struct, frozen=True):
    """The layers that keep every token."""


class SlidingWindowGroup(Struct, frozen=True):
    window: int  # a token reads this many, itself included

    def step_pages(self, page_size: int, step_tokens: int) -> int:
        """The most pages that one row touches."""
        return (self.window + step_tokens) // page_size + 2


class StateGroup(Struct, frozen=True):
    """The recurrent layers. A row needs the page that it starts in and the one before, so most others are null."""

    def step_pages(self, page_size: int, step_tokens: int) -> int:
        return RESUMING_PAGES


class CrossAttentionGroup(Struct, frozen=True):
    """The cross-attention layers. Their pages hold a request's encoder outputs, as its `EncoderLayout` says."""


TokenGroup = FullGroup | SlidingWindowGroup | StateGroup
"""A group whose page table goes by the positions of a request's tokens, and whose pages are in the radix tree."""

KVCacheGroup = TokenGroup | CrossAttentionGroup


class CostModel(Struct, frozen=True):
    """A rough latency model. Times are in seconds."""

    token: float  # for each token, outside attention
    pair: float  # for each key that a token attends to
    # The rest is measured only if there is a drafter.
    sample: float = 0.0  # the compute for one token and its logits
    reading: float = 0.0  # reading all the weights once
    used_share: float = 1.0  # the fraction of the weights that one token activates
    draft_share: float = 0.0  # a draft model's forward time, as a fraction of the target's


class EngineLimits(Struct, frozen=True):
    groups: tuple[TokenGroup, ...]
    pages: int  # in the full group's pool, numbered from 1
    page_size: int
    slots: int  # the most running requests
    step_tokens: int  # the token budget of one step
    context: int  # prompt plus output of one request; never more than the pool holds
    drafts: int = 0  # the most draft tokens for one request
    step_drafts: int = 0  # the most draft tokens verified in one step, which bounds its logits
    window_pages: int | None = None  # the pool size of window and state groups, if smaller than `pages`
    disable_chunking: bool = False  # a prompt is computed in one step, with no prefix from the cache
    cross_pages: int = 0  # the pool size of the cross-attention group

    def index(self, group: KVCacheGroup) -> int:
        """How steps name a group. The cross-attention group comes after the others."""
        return len(self.groups) if isinstance(group, CrossAttentionGroup) else self.groups.index(group)

    def pool(self, group: KVCacheGroup) -> int:
        if isinstance(group, FullGroup):
            return self.pages
        if isinstance(group, CrossAttentionGroup):
            return self.cross_pages
        return self.window_pages or self.pages

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def step_samples(self) -> int:
        return self.slots + self.step_drafts


def fewest_window_pages(groups: Iterable[TokenGroup], page_size: int, step_tokens: int) -> int:
    """The smallest pool for each window or state group with which one request can always make progress."""
    windowed = [group for group in groups if isinstance(group, SlidingWindowGroup | StateGroup)]
    return 2 * max((group.step_pages(page_size, step_tokens) for group in windowed), default=0)
