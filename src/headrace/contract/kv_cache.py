"""KV cache specs that layers declare, and the engine limits that the scheduler and the runner agree on."""

from collections.abc import Iterable

from msgspec import Struct

NULL_PAGE = 0
"""No request ever holds this page, so the padding in a batch can write to it."""

RECURRENT = -1
"""The `window` of recurrent layers. Their page holds its tokens' inputs, and the state after the last of them.

So a row needs the page that it starts in and the one before. Most other entries of its page table are the null page.
"""
RECURRENT_CHUNK = 16  # with such layers, the page size is a multiple of this
RESUMING_PAGES = 2  # the pages that a row needs to resume a state


class KVCacheSpec(Struct, frozen=True):
    """The keys and values that a layer keeps for each token. Layers with equal windows form a group and share pages."""

    heads: int
    head_size: int
    window: int | None = None  # a token attends to this many, itself included; None is all
    chunked: bool = False  # chunked local attention: a token sees back to the last multiple of the window
    latent: int = 0  # MLA: if set, values have this size and are also part of the keys (all, if `head_size` is 0)
    bidirectional: bool = False  # a token sees its whole row, so nothing is kept from one layer to the next
    keys_only: bool = False
    stride: int = 1  # compressed KV: an entry stands for this many tokens, and lies in the page of the last
    exact: bool = False  # stored in the activation dtype, whatever --kv-cache-dtype is
    skips_first: bool = False  # no later token attends to position 0; only without a window
    state: int = 0  # float32 elements in each page, if the window is RECURRENT

    @property
    def value_size(self) -> int:
        return 0 if self.keys_only else self.latent or self.head_size

    @property
    def entry_elements(self) -> int:
        return self.heads * (self.head_size + self.value_size)

    def page_entries(self, page_size: int) -> int:
        return -(-page_size // self.stride)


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
    windows: tuple[int | None, ...]  # one for each group
    pages: int  # in a group's pool, numbered from 1
    page_size: int
    slots: int  # the most running requests
    step_tokens: int  # the token budget of one step
    context: int  # prompt plus output of one request; never more than the pool holds
    drafts: int = 0  # the most draft tokens for one request
    step_drafts: int = 0  # the most draft tokens verified in one step, which bounds its logits
    window_pages: int | None = None  # the pool size of windowed groups, if smaller than `pages`
    disable_chunking: bool = False  # a prompt is computed in one step, with no prefix from the cache
    attended_bytes: int = 0  # the size of the cross-attention KV cache

    def pool(self, window: int | None) -> int:
        return (window and self.window_pages) or self.pages

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def step_samples(self) -> int:
        return self.slots + self.step_drafts


def fewest_window_pages(windows: Iterable[int | None], page_size: int, step_tokens: int) -> int:
    """The smallest pool for each windowed group with which one request can always make progress."""
    return 2 * max(
        RESUMING_PAGES if window == RECURRENT else (window + step_tokens) // page_size + 2
        for window in {each for each in windows if each} or {0}
    )
