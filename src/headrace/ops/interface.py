"""What each op means. T counts the tokens of a batch, R its rows, and S the positions that are sampled."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from headrace.contract.cache import CacheSpec
from headrace.ops.activation import Activation
from headrace.ops.delta import DeltaRule
from headrace.ops.encoding import Encoding, Quantized
from headrace.ops.routing import Gating, Routes, Routing
from headrace.ops.views import Viewers

MANY_TOKENS = 2048
"""Kernels may be chosen by the power of two of the tokens, up to this one. So start-up can try every choice."""


class Matrix(NamedTuple):
    """A weight of [outputs, inputs], or a stack of such, in whatever layout the kernels that made it prefer."""

    data: Tensor
    outputs: int
    inputs: int
    stacked: int = 1
    encoding: Encoding | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None


class Experts(NamedTuple):
    gate_up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None = None  # one expert's after the other
    down_bias: Tensor | None = None
    gating: Gating = Gating()


class PagedCache(NamedTuple):
    """One layer's keys and values. The first axis is the page; the others are up to the kernels."""

    keys: Tensor
    values: Tensor
    table: Tensor  # [slots, pages of a sequence] int32, shared by the layer's group
    spec: CacheSpec
    page_size: int
    states: Tensor | None = None  # [pages, the spec's state] float32


class SharedPrefixes(NamedTuple):
    """Groups of rows that begin with the same tokens, all before their own. Kernels may read those keys just once."""

    tokens: Tensor  # the tokens of all groups' rows, a group after the other
    starts: Tensor  # [G + 1]; group g is from tokens[starts[g]] up to tokens[starts[g + 1]]
    lengths: Tensor  # [G], of the prefixes
    live_groups: Tensor  # [1], how many groups are not padding
    row_lengths: Tensor  # [R], of each row's prefix, or 0
    row_places: Tensor  # [R], where in `tokens` each row begins


class Spliced(NamedTuple):
    """What towers have made of the images and audio among a step's tokens."""

    features: Tensor  # [T, depth, hidden size]; zeros for text
    present: Tensor  # [T, 1] bool
    company: Tensor  # [T]: a bit for each of `MODALITIES` that the token's prompt has anywhere
    viewers: Viewers | None = None  # a pass that has any is not recorded


class Batch(NamedTuple):
    """Where the tokens of a step belong. Tensors are int64, and may be padded: padding is in no row."""

    slots: Tensor  # [T]
    positions: Tensor  # [T], consecutive within a row
    starts: Tensor  # [R + 1]; row r is the tokens from starts[r] up to starts[r + 1]
    order: Tensor  # [R], the rows, those with about the most keys of their own first
    live_rows: Tensor  # [1], how many rows are not padding
    shared: SharedPrefixes
    widest: int  # no row has more tokens
    token_ids: Tensor | None = None  # [T] int32
    media: Spliced | None = None
    angles: Tensor | None = None  # [T, r]: what `rotate_and_store` turns each token by, in place of its position's
    ahead: Tensor | None = None  # [T]: the later tokens of its row that `attend` also shows to each; a run ends as one


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float
    centers: bool = False  # the mean is taken away first, as in LayerNorm
    bias: Tensor | None = None


class Rotation(NamedTuple):
    """The first r elements of a head turn in pairs: i with i + r / 2, or with its neighbour if `interleaved`."""

    angles: Tensor  # [positions, r] float32: the cosines, and then the sines
    interleaved: bool = False


class HeadNorm(NamedTuple):
    """An RMS norm over each query and key head."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float


class Qkv(NamedTuple):
    """Each is [T, heads, size], and may be strided along the first two axes. A cache of keys alone ignores `values`."""

    queries: Tensor
    keys: Tensor
    values: Tensor

    @classmethod
    def split(cls, fused: Tensor, spec: CacheSpec) -> "Qkv":
        heads = fused.unflatten(1, (-1, spec.head_size))
        return cls(*heads.split_with_sizes([heads.shape[1] - 2 * spec.heads, spec.heads, spec.heads], dim=1))


class Shaping(NamedTuple):
    """What happens to attention's scaled scores before the softmax."""

    cap: float = 0.0  # if set, a score s becomes cap * tanh(s / cap)
    slopes: Tensor | None = None  # [query heads] float32: a score then falls by so much for each token of distance
    sharpens_after: int = 0  # if set, a query at a later position p multiplies its capped scores by log p / log of this


UNSHAPED = Shaping()


class Compression(NamedTuple):
    """Makes one entry for each run of a history's stride. It pools that run's tokens, or the run before it as well.

    A token has a series of values for each such entry, the later entry's first, and then as many gates. Each element
    is weighed by a softmax of its gates. The sum is normed, and turned as if it stood at the run's start.
    """

    bias: Tensor  # [stride, series * size] float32, for the gates
    norm: Norm
    rotation: Rotation


class Mixing(NamedTuple):
    """Hyper-connections between n residual streams. A product of the normed streams gives three sets of logits.

    Sigmoids of the first n weigh the streams for a block's input, and twice those of the next n its output for each
    stream. The n x n after them say how much of each stream goes to each, after a softmax over the targets and
    `rounds` of Sinkhorn's balancing. The product may have only the first set.
    """

    streams: int
    scales: Tensor  # float32, one for each set
    bias: Tensor  # float32, added after them
    norm_eps: float
    eps: float  # added to the first weights, to the softmax, and to each sum that divides
    rounds: int


class Collapsed(NamedTuple):
    x: Tensor  # [T, width]
    blank: Tensor  # zeros like it, for the block to add to
    shares: Tensor  # [T, n + n * n] float32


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
    cache_dtype: torch.dtype  # it may be set to float8_e4m3fn, which saturates

    @abstractmethod
    def new_matrix(self, outputs: int, inputs: int, stacked: int = 1, encoding: Encoding | None = None) -> Matrix: ...

    @abstractmethod
    def write_matrix(self, matrix: Matrix, first: int, rows: Tensor | Quantized) -> None:
        """Sets the outputs from `first` on, which counts through a stack. They lie in one of its matrices.

        `rows` has the matrix's encoding, or else is [n, inputs] of any dtype. It may be on any device.
        """

    def cache_format(self, spec: CacheSpec) -> torch.dtype:
        return self.activation_dtype if spec.exact else self.cache_dtype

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
        """Those rows of an activation, or those of the token ids."""

    @abstractmethod
    def average(self, x: Tensor, lasts: Tensor, batch: Batch) -> Tensor:
        """For each of the tokens `lasts`, the mean of `x` over its row, which ends there and begins at position 0."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, in_place: bool = False, residual: Tensor | None = None) -> Tensor:
        """`x` may be some columns of an activation. With `residual`, the result is added to that, which is returned."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation = Activation.NONE,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """[T, inputs] -> [T, outputs], with the passes around the product, so that kernels can fuse them.

        `norm` comes before it. After it comes either `activation`, or the outputs are added to `residual`, in place,
        and that is returned. If `gated`, only the outputs' first half is activated, and then multiplies the second.
        """

    @abstractmethod
    def activate_gated(self, x: Tensor, activation: Activation) -> Tensor:
        """How a `gated` linear ends, for outputs that are a sum of several products."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """[T, heads, inputs], which may be strided -> [T, heads * outputs]. Each head has its own unencoded matrix."""

    @abstractmethod
    def route(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, routing: Routing, batch: Batch, ids: Tensor
    ) -> Routes:
        """Scores the product, taken in float32, and chooses, into `ids`. Rows past the batch's tokens are padding."""

    @abstractmethod
    def experts(self, x: Tensor, routes: Routes, experts: Experts, residual: Tensor) -> None:
        """Adds each token's weighted experts to `residual`, in the routes' order. An id past the stack is identity."""

    @abstractmethod
    def collapse_streams(self, streams: Tensor, matrix: Matrix, mixing: Mixing) -> Collapsed:
        """`streams` is [T, n * width]. The product is taken in float32."""

    @abstractmethod
    def mix_streams(self, streams: Tensor, output: Tensor, shares: Tensor) -> None:
        """In place: moves the streams into each other, and adds a block's output to each."""

    @abstractmethod
    def turn(self, heads: Tensor, rotation: Rotation, norm: Norm | None, batch: Batch, backwards: bool = False) -> None:
        """Norms [T, heads, size] in place, and turns the last elements of each head, in pairs of neighbours."""

    @abstractmethod
    def store(self, values: Tensor, cache: PagedCache, batch: Batch) -> None:
        """[T, size], which may be some columns of an activation, into a cache of values alone."""

    @abstractmethod
    def compress(self, recent: PagedCache, history: PagedCache, compression: Compression, batch: Batch) -> None:
        """Each token that ends a run writes its entry. Both caches have values alone."""

    @abstractmethod
    def recur(self, inputs: Tensor, gates: Tensor, rule: DeltaRule, cache: PagedCache, batch: Batch) -> Tensor:
        """Both are [T, key heads, n], and may be strided -> [T, value heads * value size].

        A row takes the state of the page before its first, and goes again through its first page's earlier tokens. It
        caches its gates as keys, its inputs as values, and the state at each page's end, unless the page is null. No
        row may read what another writes.
        """

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None = None, swish: bool = False) -> None:
        """In place: norms each head of `x`, and multiplies by the sigmoids of `gates`, or with `swish` by their SiLUs.

        `gates` is [T, parts, whole heads], and may be strided.
        """

    @abstractmethod
    def rotate_and_store(
        self, qkv: Qkv, rotation: Rotation, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        """Norms and rotates queries and keys, and caches keys and values. It may overwrite `qkv`.

        Returns the queries, [T, query heads * head size] or a view like `qkv`'s, for these kernels' `attend` alone.
        """

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        scale: float,
        cache: PagedCache,
        batch: Batch,
        *,
        latent_queries: Tensor | None = None,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
        history: PagedCache | None = None,
        shaping: Shaping = UNSHAPED,
    ) -> Tensor:
        """Attention over the cache -> [T, query heads * value size].

        With a latent cache, `latent_queries`, of the output's shape, meet the values and add to the scores. If it has
        values alone, `queries` is [T, heads, 0]. `sinks` has for each query head, in float32, the score of one more
        key, whose value is zero. Beside the cache's window, a token may see the entries of a `history` that end at or
        before it. With `selected`, from `select_keys`, it sees only those: of the history, or else of the cache.
        Without either, there may be `shaping`. Nothing in the cache outside a row's reach may affect the result: such
        memory can hold anything, NaN included.
        """

    @abstractmethod
    def select_keys(self, queries: Tensor, weights: Tensor, budget: int, cache: PagedCache, batch: Batch) -> Tensor:
        """[T, budget] int32: the numbers of each token's best entries up to its own, in order. The rest is undefined.

        The cache has one head, and without keys its values serve. A key's worth is the sum, over query heads, of
        `weights` [T, heads] times the positive part of the score. Ties go to the earlier key.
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
