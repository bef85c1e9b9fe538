"""Multi-head latent attention (MLA). Each token caches one latent, from which every head derives its key and value."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from headrace.contract.kv_cache_spec import MLASpec
from headrace.distributed import Group
from headrace.layers.attention.attention import CachedAttention, KVCacheLayer
from headrace.layers.attention.indexer import Indexer
from headrace.layers.linear import Linear
from headrace.layers.norm import RMSNorm
from headrace.layers.rotary import Rotary
from headrace.layers.sharding import ShardConstraint, stretch
from headrace.layers.weights import MatrixWeight, Scope
from headrace.ops import Batch, Matrix, Qkv
from headrace.ops.custom.sparse_attention import SparseAttentionOps

NORM_EPS = 1e-6  # regardless of the model's rms_norm_eps


class MLAShape(NamedTuple):
    heads: int
    query_rank: int | None  # q_lora_rank; None if queries are projected directly
    rank: int  # kv_lora_rank
    nope_size: int  # qk_nope_head_dim: the part of a query or key without RoPE
    value_size: int


class KVUpProjection(MatrixWeight):
    """`kv_b_proj`, split into a stack of each head's W_k and one of its W_v. `gain` scales both."""

    def __init__(self, scope: Scope, shape: MLAShape, gain: float) -> None:
        rows = shape.heads * (shape.nope_size + shape.value_size)
        super().__init__(scope.plain, scope.named({"kv_b_proj.weight": rows}), shape.rank)
        self._shape = shape
        self._gain = gain
        self._pending: Tensor | None = None

    @cached_property
    def stacks(self) -> tuple[Matrix, Matrix]:
        """The transposed W_k, and W_v."""
        heads, _, rank, nope_size, value_size = self._shape
        return self.ops.new_matrix(rank, nope_size, heads), self.ops.new_matrix(value_size, rank, heads)

    def keep_heads(self, heads: range) -> None:
        self.keep_rows([stretch(heads, self._shape.nope_size + self._shape.value_size)])
        self._shape = self._shape._replace(heads=len(heads))

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.stacks

    def write(self, name: str, first: int, rows: Tensor) -> None:
        """Pieces arrive in order and can end inside a head, so they are buffered until the last."""
        if self._pending is None:
            self._pending = rows.new_empty(self.rows, self.inputs)
        self._pending[first : first + len(rows)] = rows
        if first + len(rows) == self.rows:
            heads, self._pending = self._pending.unflatten(0, (self._shape.heads, -1)).float() * self._gain, None
            keys, values = heads.split_with_sizes([self._shape.nope_size, self._shape.value_size], dim=1)
            for stack, matrices in zip(self.stacks, (keys.transpose(1, 2), values), strict=True):
                for head, matrix in enumerate(matrices):
                    self.ops.write_matrix(stack, head * stack.outputs, matrix)


class MLAAttention(CachedAttention):
    rotary: Rotary

    def __init__(
        self,
        scope: Scope,
        hidden: int,
        shape: MLAShape,
        rotary: Rotary,
        scale: float,
        latent_gain: float = 1.0,
        indexer: Indexer | None = None,
    ) -> None:
        query_width = shape.heads * (shape.nope_size + rotary.size)
        first = {"q_a_proj": shape.query_rank} if shape.query_rank else {"q_proj": query_width}
        super().__init__(
            qkv=Linear(scope, first | {"kv_a_proj_with_mqa": shape.rank + rotary.size}, hidden),
            output=Linear(scope, {"o_proj": hidden}, shape.heads * shape.value_size),
            spec=MLASpec(shape.rank, rotary.size),
        )
        self.rotary = rotary
        self.scale = scale
        self._shape = shape
        self._indexer = indexer
        self._sparse = self.ops.custom(SparseAttentionOps)
        self._query_up: tuple[RMSNorm, Linear] | None = None
        if shape.query_rank:
            norm = RMSNorm(scope / "q_a_layernorm", shape.query_rank, NORM_EPS)
            self._query_up = norm, Linear(scope, {"q_b_proj": query_width}, shape.query_rank)
        self._latent_norm = RMSNorm(scope / "kv_a_layernorm", shape.rank, NORM_EPS)
        self._kv_up = scope.declare(KVUpProjection(scope, shape, latent_gain))

    @property
    def kv_layers(self) -> list[KVCacheLayer]:
        return [self, self._indexer] if self._indexer else [self]

    @property
    def pair_macs(self) -> int:
        return self._shape.heads * (2 * self._shape.rank + self.rotary.size)

    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        return [ShardConstraint(self._shape.heads, "attention heads")]

    def _shard_heads(self, tp_group: Group) -> None:
        """Every rank keeps the whole latent, so the KV cache is replicated."""
        own, size = tp_group.share(self._shape.heads), self._shape.nope_size + self.rotary.size
        if self._query_up:
            self._query_up[1].shard_columnwise([stretch(own, size)])
        else:
            self.qkv.shard_columnwise([stretch(own, size), range(self._shape.heads * size, self.qkv.weight.rows)])
        self._kv_up.keep_heads(own)
        self._shape = self._shape._replace(heads=len(own))

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        ops, shape, size = self.ops, self._shape, self.rotary.size
        if norm and self._indexer:  # the indexer reads x too, so the norm cannot be fused into the GEMM
            x, norm = norm(x), None
        fused = self.qkv(x, norm=norm)
        queries, latents, keys = fused.split_with_sizes([fused.shape[1] - shape.rank - size, shape.rank, size], dim=1)
        selected = None
        if self._query_up:
            query_norm, query_up = self._query_up
            queries = query_norm(queries)
            selected = self._indexer(x, queries, batch) if self._indexer else None
            queries = query_up(queries)
        q_nope, q_pe = queries.unflatten(1, (shape.heads, -1)).split_with_sizes([shape.nope_size, size], dim=2)

        qkv = Qkv(q_pe, keys[:, None], self._latent_norm(latents)[:, None])
        rotated = ops.rotate_and_store(qkv, self.rope_cache, None, self.cache, batch)
        if selected is None:
            attn_output = ops.attend_mla(q_nope, rotated, *self._kv_up.stacks, self.scale, self.cache, batch)
        else:
            attn_output = self._attend_sparse(q_nope, rotated, selected, batch)
        return self.output(attn_output, residual=residual)

    def _attend_sparse(self, q_nope: Tensor, q_pe: Tensor, selected: Tensor, batch: Batch) -> Tensor:
        """In the absorbed form, as `Ops.attend_mla` describes it."""
        ops, (w_k, w_v) = self.ops, self._kv_up.stacks
        absorbed = ops.linear_by_head(q_nope, w_k)
        latents = self._sparse.attend(q_pe, self.scale, self.cache, batch, latent_queries=absorbed, selected=selected)
        return ops.linear_by_head(latents.unflatten(1, (w_v.stacked, -1)), w_v)
