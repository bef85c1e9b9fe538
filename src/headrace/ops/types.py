"""The argument and result types of `Ops`. T is the number of tokens in a batch, and R that of its rows."""

from typing import NamedTuple

from torch import Tensor

from headrace.contract.kv_cache_spec import PageLayout
from headrace.ops.moe_types import Gating
from headrace.ops.quant import QuantScheme

RANK_MULTIPLE = 16


class Matrix(NamedTuple):
    """A weight of [outputs, inputs], or a stack of such, in whatever layout the kernels that made it prefer."""

    data: Tensor
    outputs: int
    inputs: int
    stacked: int = 1
    scheme: QuantScheme | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.data, self.scales, self.zeros) if each is not None]


class LoRAMapping(NamedTuple):
    """Which LoRA matrix of a stack each row takes."""

    ids: Tensor  # [T, rows of a token] int32, counted from 1; 0 is none
    order: Tensor | None = None  # for kernels that sort the rows by id
    starts: Tensor | None = None


class LoRAWeights(NamedTuple):
    """LoRA's A (`down`) and B (`up`), as unquantised stacks. A row's output gains x Aᵀ Bᵀ, by its own A and B."""

    down: Matrix  # its outputs are a multiple of `RANK_MULTIPLE`
    up: Matrix
    mapping: LoRAMapping


class Experts(NamedTuple):
    """The weights of a MoE layer, stacked by expert."""

    gate_up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None = None  # one expert's after the other
    down_bias: Tensor | None = None
    gating: Gating = Gating()
    gate_up_lora: LoRAWeights | None = None  # with a row for each route; one that has no matrix has the id 0
    down_lora: LoRAWeights | None = None


class PagedCache(NamedTuple):
    """One layer's paged KV cache. The first axis is the page; the others are up to the kernels."""

    keys: Tensor
    values: Tensor
    table: Tensor  # [slots, pages of a sequence] int32, shared by the layer's group
    layout: PageLayout
    page_size: int
    states: Tensor | None = None  # [pages, the layout's state] float32, or what else the kernels keep for each page
    scales: Tensor | None = None
    """[KV heads, 2] float32, for an FP8 cache: it holds keys over the first, and values over the second.

    The two are equal in an MLA cache, and a compressed KV cache has those of the window that it is read with.
    """


class SharedPrefixes(NamedTuple):
    """Cascade attention: groups of rows that share a cached prefix. Kernels may read its keys just once."""

    tokens: Tensor  # the tokens of all groups' rows, a group after the other
    starts: Tensor  # [G + 1]; group g is from tokens[starts[g]] up to tokens[starts[g + 1]]
    lengths: Tensor  # [G], of the prefixes
    live_groups: Tensor  # [1], how many groups are not padding
    row_lengths: Tensor  # [R], of each row's prefix, or 0
    row_offsets: Tensor  # [R], where in `tokens` each row begins


class MultiModalInputs(NamedTuple):
    """The encoders' embeddings of the images and audio among a step's tokens."""

    embeds: Tensor  # [T, depth, hidden size]; zeros for text
    present: Tensor  # [T, 1] bool
    modality_mask: Tensor  # [T]: a bit for each of `MODALITIES` that the token's prompt has anywhere


class CrossAttnMetadata(NamedTuple):
    """For a step in which some prompt has items that its tokens cross-attend to."""

    batch: "Batch"  # the same tokens, with the rows, slots and positions by which they read the cross-attention cache
    has_items: Tensor  # [T, 1] bool: the token's prompt has any. The others' results mean nothing
    after_item: Tensor  # [T, 1] bool: the token is at or after its prompt's first item


class Batch(NamedTuple):
    """A step's attention metadata. Tensors are int64, and may be padded: padding is in no row."""

    slots: Tensor  # [T]
    positions: Tensor  # [T], consecutive within a row
    starts: Tensor  # [R + 1]; row r is the tokens from starts[r] up to starts[r + 1]
    order: Tensor  # [R], the rows, those with about the most keys of their own first
    live_rows: Tensor  # [1], how many rows are not padding
    shared: SharedPrefixes
    widest: int  # no row has more tokens
    token_ids: Tensor | None = None  # [T] int32
    token_types: Tensor | None = None  # [T] int32: BERT's, 1 in the second text of a pair; None is all 0
    media: MultiModalInputs | None = None
    cross_attn: CrossAttnMetadata | None = None
    angles: Tensor | None = None  # [T, r]: each token's own RoPE cos and sin, instead of its position's (M-RoPE)
    rope_lengths: Tensor | None = None  # [T]: the length of sequence that dynamic RoPE or LongRoPE scales a token for
    ahead: Tensor | None = None  # [T]: how many later tokens of its row each also attends to; a span has one end
    short_rows: int = 1  # the tokens of a row that verifies drafts, which guides the choice of kernels


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float
    centers: bool = False  # the mean is taken away first, as in LayerNorm
    bias: Tensor | None = None


class RopeCache(NamedTuple):
    """RoPE rotates a head's first r elements in pairs: i with i + r / 2, or with its neighbour if `interleaved`."""

    angles: Tensor  # [positions, r] float32: the cosines, and then the sines
    interleaved: bool = False


class HeadNorm(NamedTuple):
    """QK norm: an RMS norm over each query and key head."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float


class Qkv(NamedTuple):
    """Each is [T, heads, size], and may be strided along the first two axes. A key-only cache ignores `values`."""

    queries: Tensor
    keys: Tensor
    values: Tensor

    @classmethod
    def split(cls, fused: Tensor, layout: PageLayout) -> "Qkv":
        heads = fused.unflatten(1, (-1, layout.head_size))
        return cls(*heads.split_with_sizes([heads.shape[1] - 2 * layout.heads, layout.heads, layout.heads], dim=1))


class ScoreMod(NamedTuple):
    """What happens to attention's scaled scores before the softmax."""

    cap: float = 0.0  # soft cap: if set, a score s becomes cap * tanh(s / cap)
    slopes: Tensor | None = None  # [query heads] float32, for ALiBi: what a score loses per token of distance
    sharpens_after: int = 0  # if set, a query at a later position p multiplies its capped scores by log p / log of this


NO_SCORE_MOD = ScoreMod()


class SamplerTable(NamedTuple):
    """Sampling parameters, indexed by slot."""

    settings: Tensor  # [slots, 4] float32: 1 / temperature or 0 for greedy, top_k, top_p, min_p
    seeds: Tensor  # [slots] int64
