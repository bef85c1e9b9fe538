"""What each op means. T counts the tokens of a batch, R its rows, and S the positions that are sampled."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from headrace.contract.cache import CacheSpec

MANY_TOKENS = 2048
"""Kernels may be chosen by the power of two of the tokens, up to this one. So start-up can try every choice."""


class Matrix(NamedTuple):
    """A weight of [outputs, inputs], in whatever layout the kernels that made it prefer."""

    data: Tensor
    outputs: int
    inputs: int


class PagedCache(NamedTuple):
    """One layer's keys and values. The first axis is the page; the others are up to the kernels."""

    keys: Tensor
    values: Tensor
    table: Tensor  # [slots, pages of a sequence] int32, shared by the layer's group
    spec: CacheSpec
    page_size: int


class SharedPrefixes(NamedTuple):
    """Groups of rows that begin with the same tokens, all before their own. Kernels may read those keys just once."""

    tokens: Tensor  # the tokens of all groups' rows, a group after the other
    starts: Tensor  # [G + 1]; group g is from tokens[starts[g]] up to tokens[starts[g + 1]]
    lengths: Tensor  # [G], of the prefixes
    live_groups: Tensor  # [1], how many groups are not padding
    row_lengths: Tensor  # [R], of each row's prefix, or 0
    row_places: Tensor  # [R], where in `tokens` each row begins


class Batch(NamedTuple):
    """Where the tokens of a step belong. Tensors are int64, and may be padded: padding is in no row."""

    slots: Tensor  # [T]
    positions: Tensor  # [T], consecutive within a row
    starts: Tensor  # [R + 1]; row r is the tokens from starts[r] up to starts[r + 1]
    order: Tensor  # [R], the rows, those with about the most keys of their own first
    live_rows: Tensor  # [1], how many rows are not padding
    shared: SharedPrefixes
    widest: int  # no row has more tokens


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float


class HeadNorm(NamedTuple):
    """An RMS norm over each query and key head."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float


class SamplerTable(NamedTuple):
    """Indexed by slot."""

    settings: Tensor  # [slots, 4] float32: 1 / temperature or 0 for greedy, top_k, top_p, min_p
    seeds: Tensor  # [slots] int64


class Ops(ABC):
    name: ClassVar[str]
    page_multiple: ClassVar[int] = 1  # page sizes must be a multiple of this
    records_ahead: ClassVar[bool] = False  # recording is slow, so do it at start-up for a few padded shapes

    batch_invariant = False  # a row's results do not depend on the rest of its batch
    device: torch.device
    weight_dtype: torch.dtype
    activation_dtype: torch.dtype  # also of vectors: norm weights and biases
    cache_dtype: torch.dtype

    @abstractmethod
    def new_matrix(self, outputs: int, inputs: int) -> Matrix: ...

    @abstractmethod
    def write_matrix(self, matrix: Matrix, first: int, rows: Tensor) -> None:
        """Sets the outputs from `first` on. `rows` is [n, inputs], of any dtype and on any device."""

    @abstractmethod
    def new_cache(self, spec: CacheSpec, pages: int, page_size: int, table: Tensor) -> PagedCache: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A large table. On a CPU it takes memory only where it is written."""

    @abstractmethod
    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        """[T] int32 -> [T, inputs]"""

    @abstractmethod
    def gather(self, x: Tensor, tokens: Tensor) -> Tensor:
        """Those rows of an activation."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """[T, inputs] -> [T, outputs], with the passes around the product, so that kernels can fuse them.

        `norm` comes before it. After it, either `gated` turns the outputs' two halves into silu(first) * second, or
        the outputs are added to `residual`, in place, and that is returned.
        """

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        """Norms and rotates queries and keys, caches keys and values, and returns the queries. It may overwrite `qkv`.

        `qkv` is [T, (query heads + 2 KV heads) * head size]. `angles` is [positions, head size] in float32, the
        cosines and then the sines. Element i of a head turns with element i + head size / 2.
        """

    @abstractmethod
    def attend(self, queries: Tensor, scale: float, cache: PagedCache, batch: Batch) -> Tensor:
        """Causal attention over the cache, [T, query heads * head size] in and out.

        Nothing in the cache outside a row's reach may affect it: such memory can hold anything, NaN included.
        """

    @abstractmethod
    def mask(self, logits: Tensor, numbers: Tensor, bits: Tensor) -> None:
        """In row i, sets to minus infinity each logit whose bit in `bits[numbers[i]]`, lowest first, is 0.

        Both are int32. A row with a negative number stays as it is.
        """

    @abstractmethod
    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        """[S, vocabulary] -> [S] int32: of the tokens that pass the filters, the one with the highest noisy logit.

        The noise is Gumbel, and a pure function of seed, position and token (see `reference.noise`). Ranks break
        ties by the lower id. Whatever the logits hold, the result is inside the vocabulary.
        """

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor:
        """[S, vocabulary], in any format -> the same in float32"""

    def record(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Runs `forward`. Returns its output, and a cheaper way to run it again on the same input memory.

        An output is valid until the next recording is made or replayed.
        """
        return forward(), forward

    def close(self) -> None:  # noqa: B027
        """Gives back what is not a tensor."""
