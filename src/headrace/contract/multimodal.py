"""Multimodal types: images and audio on their way from a request to the decoder, as files and then as embeddings."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Modality = Literal["image", "audio"]
MODALITIES: tuple[Modality, ...] = ("image", "audio")

Samples = NDArray[np.float32]  # mono audio


class MultiModalData(Struct, frozen=True, weakref=True):
    """A file, and all else that determines its embeddings. It is far smaller than the processor's output."""

    modality: Modality
    data: bytes
    low_detail: bool = False
    among_few: bool = False  # its prompt has at most `Placeholders.few` items of this modality
    beside_images: bool = False  # audio in a prompt that also has an image; some families project it differently
    reduction: int = 1  # a huge image's sides are divided by this as it is decoded


class ExpandedPlaceholder(NamedTuple):
    mm_data: MultiModalData  # with `reduction` set
    text: str  # replaces its marker


class MultiModalEmbeds(Struct, frozen=True):
    vectors: bytes  # [tokens, depth, hidden size], in the activation dtype
    packed_grid: bytes = b""  # [tokens, 3] int32: time, row and column, for M-RoPE
    cross_attn_states: bytes = b""  # [n, hidden size], in the activation dtype
    cross_attn_length: int = 0  # its n
    padding: int = 0  # trailing rows of `cross_attn_states` that are padding

    @property
    def nbytes(self) -> int:
        return len(self.vectors) + len(self.cross_attn_states)


class MultiModalItem(Struct, frozen=True):
    """One image or audio clip in a prompt. It holds `mm_data` until it is encoded, and `embeds` from then on."""

    key: bytes  # a digest of `mm_data`
    modality: Modality
    packed_positions: bytes  # int32, ascending: the positions of its placeholder tokens
    mm_data: MultiModalData | None
    embeds: MultiModalEmbeds | None = None

    @property
    def positions(self) -> NDArray[np.int32]:
        return np.frombuffer(self.packed_positions, np.int32)

    @property
    def span(self) -> range:
        return range(int(self.positions[0]), int(self.positions[-1]) + 1)


class MultiModalSpec(Struct, frozen=True):
    """How a model's decoder consumes multimodal embeddings."""

    depth: int = 1  # vectors for a token: the first is its embedding, and each other is added after one more layer
    bidirectional: bool = False  # an item's adjacent tokens all see each other, so no chunk may end among them
    vector_width: int | None = None  # set if an item is a whole input, whose one embedding is the pooled output
    cross_attn_length: int = 0  # the most states for cross-attention that an item has; 0 without cross-attention


class Placeholders(Struct, frozen=True):
    """How a family's prompts mark one modality."""

    marker: str  # stands for a whole item, until it is expanded
    placeholder: str  # the token whose embedding is replaced by the encoder's output
    inline: str = ""  # what to put in a message if the template knows only text; by default the marker
    pattern: str = ""  # a regular expression, if prompts have other spellings of the marker too
    few: int = 0  # in a prompt with at most this many items, each gets more tokens


class PlaceholderExpander(Protocol):
    """What the front end needs of a family's multimodal processor. It is thread-safe."""

    @property
    def placeholders(self) -> Mapping[Modality, Placeholders]: ...

    def prefix_salt(self, media: Sequence[MultiModalItem]) -> str:
        """A cache salt for whatever about the items changes how all tokens are computed, even those before them."""

    def expand_placeholder(self, mm_data: MultiModalData, number: int) -> ExpandedPlaceholder:
        """Expands the marker of the prompt's item at index `number`. A bad file header raises `RequestError`."""

    def save(self, modality: Modality, given: object) -> bytes:
        """Serialises an image or audio object that a Python caller has in memory into a file's bytes."""
