"""KV cache specs: what a layer keeps for each token, with one type for each kind of layer.

A spec names its `group`, which is all that the scheduler knows of it, and its `layout`, which is all that kernels know.
"""

from msgspec import Struct

from headrace.contract.kv_cache import CrossAttentionGroup, FullGroup, KVCacheGroup, SlidingWindowGroup, StateGroup


class PageLayout(Struct, frozen=True):
    """What a layer's page holds, and which entries a token attends to. An entry is a key and a value for each head."""

    heads: int
    head_size: int  # of a key; may be 0
    value_size: int  # may be 0
    values_in_keys: bool = False  # as in MLA: queries are scored against the key and the value, joined
    stride: int = 1  # an entry stands for this many tokens, and lies in the page of the last
    state: int = 0  # float32 elements in each page, beside the entries
    exact: bool = False  # entries are in the activation dtype, whatever --kv-cache-dtype is
    window: int | None = None  # a token attends to this many, itself included; None is all
    chunked: bool = False  # a token sees back only to the last multiple of the window
    bidirectional: bool = False  # every token of a row sees what its last token sees
    skips_first: bool = False  # no later token attends to position 0; only without a window

    @property
    def latent(self) -> int:
        """The size of the values that are a part of the keys, or 0."""
        return self.value_size if self.values_in_keys else 0

    @property
    def entry_elements(self) -> int:
        return self.heads * (self.head_size + self.value_size)

    def page_entries(self, page_size: int) -> int:
        return -(-page_size // self.stride)


class KVCacheSpec(Struct, frozen=True):
    @property
    def group(self) -> KVCacheGroup:
        return FullGroup()

    @property
    def layout(self) -> PageLayout:
        raise NotImplementedError


class AttentionSpec(KVCacheSpec, frozen=True):
    """The base of the kinds that keep a key and a value for each KV head."""

    heads: int
    head_size: int

    @property
    def kv_width(self) -> int:
        """The elements of a token's keys and values."""
        return 2 * self.heads * self.head_size


class FullAttentionSpec(AttentionSpec, frozen=True):
    skips_first: bool = False  # for EAGLE, which has no entry at position 0

    @property
    def layout(self) -> PageLayout:
        return PageLayout(self.heads, self.head_size, self.head_size, skips_first=self.skips_first)


class SlidingWindowSpec(AttentionSpec, frozen=True):
    window: int  # a token attends to this many, itself included
    chunked: bool = False  # chunked local attention: a token sees back only to the last multiple of the window

    @property
    def group(self) -> KVCacheGroup:
        return SlidingWindowGroup(self.window)

    @property
    def layout(self) -> PageLayout:
        return PageLayout(self.heads, self.head_size, self.head_size, window=self.window, chunked=self.chunked)


class EncoderOnlyAttentionSpec(AttentionSpec, frozen=True):
    """Bidirectional attention. Nothing is kept from one layer to the next, so layers with equal specs share a cache."""

    @property
    def layout(self) -> PageLayout:
        return PageLayout(self.heads, self.head_size, self.head_size, bidirectional=True)


class CrossAttentionSpec(AttentionSpec, frozen=True):
    """The keys and values of encoder outputs, which are written once."""

    @property
    def group(self) -> KVCacheGroup:
        return CrossAttentionGroup()

    @property
    def layout(self) -> PageLayout:
        return PageLayout(self.heads, self.head_size, self.head_size, exact=True, bidirectional=True)


class MLASpec(KVCacheSpec, frozen=True):
    """One latent and one RoPE key, for all heads."""

    rank: int
    rope_size: int
    skips_first: bool = False  # as in `FullAttentionSpec`

    @property
    def layout(self) -> PageLayout:
        return PageLayout(1, self.rope_size, self.rank, values_in_keys=True, skips_first=self.skips_first)


class SlidingWindowMLASpec(KVCacheSpec, frozen=True):
    """One latent that is both the key and the value of all heads, within a window."""

    size: int
    window: int

    @property
    def group(self) -> KVCacheGroup:
        return SlidingWindowGroup(self.window)

    @property
    def layout(self) -> PageLayout:
        return PageLayout(1, 0, self.size, values_in_keys=True, window=self.window)


class CompressedKVSpec(KVCacheSpec, frozen=True):
    """One latent for every `stride` tokens, which is both the key and the value of all heads."""

    size: int
    stride: int

    @property
    def layout(self) -> PageLayout:
        return PageLayout(1, 0, self.size, values_in_keys=True, stride=self.stride)


class IndexerSpec(KVCacheSpec, frozen=True):
    """The one key of a sparse attention indexer, which has no values."""

    head_size: int

    @property
    def layout(self) -> PageLayout:
        return PageLayout(1, self.head_size, 0)


class HiddenStateSpec(KVCacheSpec, frozen=True):
    """A vector that is read back unrounded, and that no query attends to."""

    size: int
    window: int | None = None  # only so many of the last tokens' are read; None is any

    @property
    def group(self) -> KVCacheGroup:
        return FullGroup() if self.window is None else SlidingWindowGroup(self.window)

    @property
    def layout(self) -> PageLayout:
        return PageLayout(1, 0, self.size, exact=True)


class StateSpec(KVCacheSpec, frozen=True):
    """A recurrent layer. A page holds what is needed to replay its tokens, and the state after the last of them.

    Sizes are for one of `heads`, the parts that tensor parallelism divides. Gates are what skips the convolution:
    Gated DeltaNet's and KDA's decays and betas, or Mamba2's time steps. A short convolution has only inputs.
    """

    heads: int
    input_size: int  # of a token, before the convolution
    gate_size: int = 0  # of a token
    state_size: int = 0  # in float32

    @property
    def group(self) -> KVCacheGroup:
        return StateGroup()

    @property
    def layout(self) -> PageLayout:
        """The gates take the keys' place, and the inputs the values'."""
        return PageLayout(self.heads, self.gate_size, self.input_size, state=self.heads * self.state_size, exact=True)
