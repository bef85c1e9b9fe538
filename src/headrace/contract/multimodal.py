"""Images and audio on their way from a request to the decoder: first as files, and then as features."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Modality = Literal["image", "audio"]
MODALITIES: tuple[Modality, ...] = ("image", "audio")

Samples = NDArray[np.float32]  # of one channel


class MultiModalData(Struct, frozen=True, weakref=True):
    """A file, and all else that decides its features. It is far smaller than what a processor makes of it."""

    modality: Modality
    data: bytes
    low_detail: bool = False
    among_few: bool = False  # its prompt has no more of this modality than the notation's `few`
    beside_images: bool = False  # it is a sound, and its prompt has an image; some families project it otherwise then
    reduction: int = 1  # a huge image's sides are divided by this as it is decoded


class ExpandedPlaceholder(NamedTuple):
    upload: MultiModalData  # with its reduction
    text: str  # replaces its marker


class MultiModalEmbeds(Struct, frozen=True):
    vectors: bytes  # [tokens, depth, hidden size], in the format of activations
    packed_grid: bytes = b""  # [tokens, 3] int32: time, row and column, where rotary positions have those axes
    attended: bytes = b""  # [n, hidden size], in the format of activations, for a decoder with cross-attention
    padding: int = 0  # so many of the last of those stand for no part of the medium

    @property
    def nbytes(self) -> int:
        return len(self.vectors) + len(self.attended)


class MultiModalItem(Struct, frozen=True):
    """One image or sound in a prompt. It has its upload until it is encoded, and its features from then on."""

    key: bytes  # a digest of the upload
    modality: Modality
    packed_places: bytes  # int32, ascending: the tokens whose embeddings its features replace
    upload: MultiModalData | None
    features: MultiModalEmbeds | None = None

    @property
    def places(self) -> NDArray[np.int32]:
        return np.frombuffer(self.packed_places, np.int32)

    @property
    def span(self) -> range:
        return range(int(self.places[0]), int(self.places[-1]) + 1)


class MultiModalSpec(Struct, frozen=True):
    """How a model's decoder takes features."""

    depth: int = 1  # vectors for a token: the first is its embedding, and each other is added after one more layer
    bidirectional: bool = False  # a medium's adjacent tokens all see each other, so no chunk may end among them
    vector_width: int | None = None  # if a medium is an input of its own, whose one feature is that input's vector
    attended: bool = False  # there are features outside the sequence too, needed for as long as a request runs


class Placeholders(Struct, frozen=True):
    """How a family's prompts write one modality."""

    marker: str  # stands for a whole medium, until that is spelled out
    placeholder: str  # the token whose embedding a feature replaces
    inline: str = ""  # what to put in a message if the template knows only text; by default the marker
    pattern: str = ""  # a regular expression, if prompts have other spellings of the marker too
    few: int = 0  # in a prompt with at most so many, each is given more tokens


class PlaceholderExpander(Protocol):
    """What the front end needs of a family's processor. Any thread may call it."""

    @property
    def notations(self) -> Mapping[Modality, Placeholders]: ...

    def prefix_salt(self, media: Sequence[MultiModalItem]) -> str:
        """What it is about a prompt's media that changes the computation for all its tokens, even those before them."""

    def spell(self, upload: MultiModalData, number: int) -> ExpandedPlaceholder:
        """For a prompt's medium of that number, from 0. A bad header raises `RequestError`."""

    def save(self, modality: Modality, given: object) -> bytes:
        """A file of what a Python caller has in memory."""
