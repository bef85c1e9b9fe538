"""What layers declare about their caches, and the sizes that scheduler and runner agree on."""

from collections.abc import Iterable

from msgspec import Struct

NULL_PAGE = 0
"""No request ever holds this page, so the padding in a batch can write to it."""

RECURRENT = -1
"""The window of layers that carry a state. Their page has its tokens' inputs, and the state after the last of them.

So a row needs the page that it starts in and the one before. Most other entries of its page table are the null page.
"""
RECURRENT_CHUNK = 16  # with such layers, the page size is a multiple of this
RESUMING_PAGES = 2  # those that a row needs


class KVCacheSpec(Struct, frozen=True):
    """The keys and values that a layer keeps for each token. Layers with equal windows form a group and share pages."""

    heads: int
    head_size: int
    window: int | None = None  # a token attends to this many, itself included; None is all
    chunked: bool = False  # the window does not slide: a token sees back to the last multiple of it
    latent: int = 0  # if set, values have this size, and are a part of the keys too: all of them, if `head_size` is 0
    bidirectional: bool = False  # a token sees its whole row, so nothing is kept from one layer to the next
    keys_only: bool = False
    stride: int = 1  # an entry stands for so many tokens, and lies in the page of their last
    exact: bool = False  # it has the format of activations, whatever other caches have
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
    """Roughly the seconds that tokens take."""

    token: float  # for each token, outside attention
    pair: float  # for each key that a token attends to
    # The rest is measured only if there is a drafter.
    sample: float = 0.0  # the arithmetic of a token and its logits
    reading: float = 0.0  # all the weights, once
    used_share: float = 1.0  # of the weights, that one token meets
    draft_share: float = 0.0  # what a draft model's pass takes, against the target's


class EngineLimits(Struct, frozen=True):
    windows: tuple[int | None, ...]  # one for each group
    pages: int  # in a group's pool, numbered from 1
    page_size: int
    slots: int  # requests that can run at once
    step_tokens: int  # the budget of one step
    context: int  # prompt plus output of one request; never more than the pool holds
    drafts: int = 0  # the most that the drafter proposes for a request
    step_drafts: int = 0  # the most that one step verifies in all, which bounds its logits
    window_pages: int | None = None  # if the groups with a window have fewer
    disable_chunking: bool = False  # a prompt is computed in one step, with no prefix from the cache
    attended_bytes: int = 0  # for the keys and values of media that layers attend to

    def pool(self, window: int | None) -> int:
        return (window and self.window_pages) or self.pages

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def step_samples(self) -> int:
        return self.slots + self.step_drafts


def fewest_window_pages(windows: Iterable[int | None], page_size: int, step_tokens: int) -> int:
    """With so many in each group that has a window, one request can always go on."""
    return 2 * max(
        RESUMING_PAGES if window == RECURRENT else (window + step_tokens) // page_size + 2
        for window in {each for each in windows if each} or {0}
    )
