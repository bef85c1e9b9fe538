"""`Ops`, the interface that every kernel backend implements, and `CustomOps`, for what few models need.

In shapes, T is the tokens of a batch, R its rows, and S the positions that are sampled.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import PageLayout
from headrace.ops.activation import Activation
from headrace.ops.allocations import AllocationRegistry
from headrace.ops.moe_types import Routes, Routing
from headrace.ops.quant import Quantized, QuantScheme
from headrace.ops.types import (
    NO_SCORE_MOD,
    Batch,
    Experts,
    HeadNorm,
    LoRAMapping,
    LoRAWeights,
    Matrix,
    Norm,
    PagedCache,
    Qkv,
    RopeCache,
    SamplerTable,
    ScoreMod,
)

NO_TOKEN = -2
MANY_TOKENS = 2048
"""Kernels may be chosen by the power of two of the tokens, up to this one. So start-up can try every choice."""
MLA_SCRATCH_BYTES = 512 << 20
"""The most that `attend_mla` takes on a GPU, for expanded keys and values."""


class CustomOps:
    """A group of ops in plain torch, from `ops/custom/`. A backend that has kernels for them lists its subclass."""

    def __init__(self, ops: "Ops") -> None:
        self.ops = ops


Custom = TypeVar("Custom", bound=CustomOps)


class Ops(ABC):
    name: ClassVar[str]
    custom_ops: ClassVar[tuple[type[CustomOps], ...]] = ()
    page_multiple: ClassVar[int] = 1  # page sizes must be a multiple of this
    captures_at_startup: ClassVar[bool] = False  # graph capture is slow, so do it at start-up for a few padded shapes

    batch_invariant = False  # a row's results do not depend on the rest of its batch
    device: torch.device
    weight_dtype: torch.dtype
    activation_dtype: torch.dtype  # also of vectors: norm weights and biases
    cache_dtype: torch.dtype  # it may be float8_e4m3fn, which saturates
    weight_allocations: AllocationRegistry  # what `new_matrix` has made, and whatever else is released with the weights
    cache_allocations: AllocationRegistry  # what `new_cache` has made

    def custom(self, group: type[Custom]) -> Custom:
        """This backend's kernels for `group`, or else its plain torch."""
        return next((each for each in self.custom_ops if issubclass(each, group)), group)(self)

    @abstractmethod
    def new_matrix(
        self, outputs: int, inputs: int, stacked: int = 1, scheme: QuantScheme | None = None,
        dtype: torch.dtype | None = None,
    ) -> Matrix:  # fmt: skip
        """`dtype` is `weight_dtype`, or may be float32 for one unquantised matrix, which no GEMM then rounds."""

    @abstractmethod
    def write_matrix(self, matrix: Matrix, first: int, rows: Tensor | Quantized) -> None:
        """Sets the outputs from `first` on, which counts through a stack. They lie in one of its matrices.

        `rows` has the matrix's quantisation scheme, or else is [n, inputs] of any dtype. It may be on any device.
        """

    def cache_format(self, layout: PageLayout) -> torch.dtype:
        return self.activation_dtype if layout.exact else self.cache_dtype

    @abstractmethod
    def new_cache(self, layout: PageLayout, pages: int, page_size: int, table: Tensor) -> PagedCache: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A large table. On a CPU it takes memory only where it is written."""

    @abstractmethod
    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        """[T] int32 -> [T, inputs]"""

    @abstractmethod
    def gather(self, x: Tensor, tokens: Tensor) -> Tensor:
        """The rows `tokens` of an activation, or of the token ids."""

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
        """[T, inputs] -> [T, outputs], with the elementwise ops around the GEMM, so that kernels can fuse them.

        `norm` comes before it. After it comes either `activation`, or the outputs are added to `residual`, in place,
        and that is returned. If `gated`, only the outputs' first half is activated, and then multiplies the second.
        """

    @abstractmethod
    def activate_gated(self, x: Tensor, activation: Activation) -> Tensor:
        """The epilogue of a `gated` linear (act-and-mul), for outputs that are a sum of several GEMMs."""

    @abstractmethod
    def map_loras(self, ids: Tensor, stacked: int) -> LoRAMapping:
        """Maps rows to `stacked` LoRA matrices. Another op must run between this and the `add_lora` that uses it."""

    @abstractmethod
    def add_lora(
        self, output: Tensor, x: Tensor, lora: LoRAWeights, activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Tensor:  # fmt: skip
        """Adds the LoRA delta of `x` to the base GEMM's `output`, in place, then applies `linear`'s epilogue."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """[T, heads, inputs], maybe strided -> [T, heads * outputs]. Each head has its own unquantised matrix."""

    @abstractmethod
    def route(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, routing: Routing, batch: Batch, ids: Tensor
    ) -> Routes:
        """MoE top-k routing into `ids`, from logits in float32. Rows past the batch's tokens are padding."""

    @abstractmethod
    def experts(self, x: Tensor, routes: Routes, experts: Experts, residual: Tensor) -> None:
        """Fused MoE: adds the weighted experts to `residual`, in top-k order. An id past the stack is identity."""

    @abstractmethod
    def store(self, values: Tensor, cache: PagedCache, batch: Batch) -> None:
        """Writes [T, size], which may be some columns of an activation, to a value-only cache."""

    @abstractmethod
    def recall(self, cache: PagedCache, batch: Batch) -> Tensor:
        """Reads what `store` wrote at the position before each token's, or at position 0. The cache is exact."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None = None, swish: bool = False) -> None:
        """In place: norms each head of `x`, and multiplies by the sigmoids of `gates`, or with `swish` by their SiLUs.

        `gates` is [T, parts, whole heads], and may be strided.
        """

    @abstractmethod
    def rotate_and_store(
        self, qkv: Qkv, rope_cache: RopeCache, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        """QK norm and RoPE, fused with the write to the KV cache. It may overwrite `qkv`.

        Returns the queries, [T, query heads * head size] or a view like `qkv`'s, for these kernels' `attend` alone.
        """

    @abstractmethod
    def rotate_queries(self, queries: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch) -> Tensor:
        """What `rotate_and_store` does to [T, heads, size] queries, for a layer that writes no keys in this pass."""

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
        score_mod: ScoreMod = NO_SCORE_MOD,
    ) -> Tensor:
        """Paged attention -> [T, query heads * value size].

        With an MLA cache, `latent_queries`, of the output's shape, are scored against the values too. If the cache is
        value-only, `queries` is [T, heads, 0]. `sinks` has for each query head, in float32, the score of one more
        key, whose value is zero. Nothing in the cache outside a row's reach may affect the result: such memory can
        hold anything, NaN included.
        """

    def attend_mla(
        self, nope_queries: Tensor, rope_queries: Tensor, w_k: Matrix, w_v: Matrix, scale: float, cache: PagedCache,
        batch: Batch,
    ) -> Tensor:  # fmt: skip
        """MLA: a head's key is W_k c beside the RoPE key, and its value W_v c, for each cached latent c.

        `nope_queries` is [T, heads, size], and `w_k` is a stack of the transposed W_k. This is the absorbed form: W_k
        moves to the queries and W_v to the output, so that all heads attend to c itself.
        """
        absorbed = self.linear_by_head(nope_queries, w_k)
        latents = self.attend(rope_queries, scale, cache, batch, latent_queries=absorbed)
        return self.linear_by_head(latents.unflatten(1, (w_v.stacked, -1)), w_v)

    @abstractmethod
    def mask(self, logits: Tensor, numbers: Tensor, bits: Tensor) -> None:
        """Applies grammar bitmasks: in row i, a logit whose bit in `bits[numbers[i]]` (lowest first) is 0 becomes -inf.

        Both are int32. A row with a negative number stays as it is.
        """

    @abstractmethod
    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        """[S, vocabulary] -> [S] int32: of the tokens that pass the filters, the one with the highest noisy logit.

        The noise is Gumbel, and a pure function of seed, position and token (see `reference.noise`). Ranks break
        ties by the lower id. A row with a NaN gives NO_TOKEN, and any other a token of the vocabulary.
        """

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor:
        """[S, vocabulary], in any format -> the same in float32"""

    @abstractmethod
    def ngram_propose(
        self, proposals: Tensor, tokens: Tensor, computed: Tensor, slots: Tensor, shortest: int, longest: int
    ) -> None:
        """N-gram drafts for each of `slots` that is not negative. Its text is its `computed` tokens and one more.

        The drafts are what followed the longest earlier match with the text's end, of up to `longest` tokens, and of
        equals the latest. At the text's end they go round again. They are written after it in `tokens`, and into
        `proposals`, [slots, 1 + drafts] int32, after their number, or after 0 if the match is below `shortest`.
        """

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Runs `forward`. Returns its output, and a function that replays its graph on the same input memory.

        An output is valid until the next graph is captured or replayed.
        """
        return forward(), forward

    def graph_break(self, work: Callable[[], None]) -> None:
        """Runs work that cannot be captured. Within a graph, each replay runs it again at this point."""
        work()

    def adjust_threads(self) -> None:  # noqa: B027
        """Before each step, on the thread that runs it. On a CPU the step then takes only cores that are free."""

    def drop_graphs(self) -> None:  # noqa: B027
        """Frees the graphs that would not survive a release of memory. Each is captured again at its next replay."""

    def close(self) -> None:  # noqa: B027
        """Frees the resources that are not tensors."""
