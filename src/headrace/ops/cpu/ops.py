"""`CpuOps`: calls the C kernels by name. Each argument list follows that kernel's struct, field for field."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import PageLayout
from headrace.ops.activation import Activation
from headrace.ops.cpu.arguments import (
    cache_of,
    heads_of,
    linear_of,
    matrix_of,
    paging_of,
    rotary_of,
    rows_of,
)
from headrace.ops.cpu.build import build
from headrace.ops.cpu.custom.compressed_kv import CpuCompressedKVOps
from headrace.ops.cpu.custom.gated_delta import CpuGatedDeltaOps
from headrace.ops.cpu.custom.hyper_connections import CpuHyperConnectionOps
from headrace.ops.cpu.custom.sparse_attention import CpuSparseAttentionOps
from headrace.ops.cpu.graph import Arena, CpuGraph
from headrace.ops.cpu.library import Argument, Native
from headrace.ops.cpu.matrices import Matrices
from headrace.ops.moe_types import Routes, Routing
from headrace.ops.quant import Quantized, QuantScheme
from headrace.ops.reference.ops import ReferenceOps
from headrace.ops.sizes import round_up
from headrace.ops.types import (
    NO_SCORE_MOD,
    Batch,
    Experts,
    HeadNorm,
    LoRAWeights,
    Matrix,
    Norm,
    PagedCache,
    Qkv,
    RopeCache,
    SamplerTable,
    ScoreMod,
)

KEY_RUN = 16
CACHE_LINE = 16  # in float32 elements


class CpuOps(ReferenceOps):
    name = "cpu"
    page_multiple = KEY_RUN
    batch_invariant = True
    custom_ops = (CpuCompressedKVOps, CpuGatedDeltaOps, CpuHyperConnectionOps, CpuSparseAttentionOps)

    def __init__(self, dtype: torch.dtype, library: Path | None = None, sharers: int = 1) -> None:
        super().__init__(torch.device("cpu"), dtype, sharers)
        self.activation_dtype = torch.float32
        self.cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        self._native = Native(library or build(), self._threads.most)
        self._matrices = Matrices(self._native)
        self._arena: Arena = {}
        self._graph: CpuGraph | None = None

    def adjust_threads(self) -> None:
        super().adjust_threads()
        self._native.use_threads(self._threads.count)

    def _allocate_matrix(
        self, outputs: int, inputs: int, stacked: int, scheme: QuantScheme | None, dtype: torch.dtype
    ) -> Matrix:
        return self._matrices.allocate(outputs, inputs, stacked, scheme, dtype)

    def write_matrix(self, matrix: Matrix, first: int, rows: Tensor | Quantized) -> None:
        self._matrices.write(matrix, first, rows)

    def new_cache(self, layout: PageLayout, pages: int, page_size: int, table: Tensor) -> PagedCache:
        cache = super().new_cache(layout, pages, page_size, table)
        if cache.keys.dtype != torch.float16:
            return cache
        entries = layout.page_entries(page_size)
        exponents = self.zeros((pages, layout.heads, entries, 2), torch.int8)  # see kernels/cache.h
        self.held_caches.add(exponents)
        return cache._replace(states=exponents)

    def _head_shapes(self, layout: PageLayout, entries: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (entries // KEY_RUN, layout.head_size, KEY_RUN), (entries, round_up(layout.value_size, KEY_RUN))

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        output = self.empty(len(token_ids), matrix.inputs)
        self.call("embed", *rows_of(output), *matrix_of(matrix), token_ids, len(token_ids))
        return output

    def gather(self, x: Tensor, tokens: Tensor) -> Tensor:
        rows = super().gather(x, tokens)
        return self.empty(*rows.shape).copy_(rows) if rows.is_floating_point() else rows

    def average(self, x: Tensor, lasts: Tensor, batch: Batch) -> Tensor:
        output = self.empty(len(lasts), x.shape[1])
        self.call("average", *rows_of(output), *output.shape, *rows_of(x), lasts, batch.positions)
        return output

    def norm(self, x: Tensor, norm: Norm, in_place: bool = False, residual: Tensor | None = None) -> Tensor:
        adds = residual is not None
        output = residual if residual is not None else x if in_place else self.empty(*x.shape)
        self.call("norm", *rows_of(output), *rows_of(x), *norm._replace(eps=float(norm.eps)), adds, *x.shape)
        return output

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
        x = self.norm(x, norm) if norm else x
        output = self.empty(len(x), matrix.outputs) if residual is None else residual
        self.call("linear", *linear_of(output, x, matrix, bias, adds=residual is not None))
        return self._activate(output, activation, gated)

    def add_lora(
        self, output: Tensor, x: Tensor, lora: LoRAWeights, activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Tensor:  # fmt: skip
        self._add_lora(output, x, lora)
        return self._activate(output, activation, gated)

    def activate_gated(self, x: Tensor, activation: Activation) -> Tensor:
        output = self.empty(len(x), x.shape[1] // 2)
        self.call("activate_rows", *rows_of(output), *rows_of(x), *output.shape, activation, True)
        return output

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        output = self.empty(len(x), stack.stacked * stack.outputs)
        self.call("linear_by_head", *linear_of(output, x[:, 0], stack), x.stride(1), stack.stacked)
        return output

    def route(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, routing: Routing, batch: Batch, ids: Tensor
    ) -> Routes:
        logits, rule = self.linear(x, matrix, bias), routing.rule
        routes = Routes(ids, self._allocate(ids.numel()).view(ids.shape))
        self.call(
            "route", *routes, *rows_of(logits), *logits.shape, batch.starts[-1:], batch.token_ids,
            routing.correction_bias, routing.table, *rule._replace(scale=float(rule.scale)),
        )  # fmt: skip
        return routes

    def experts(self, x: Tensor, routes: Routes, experts: Experts, residual: Tensor) -> None:
        count, (hidden, inner), stacked = routes.ids.numel(), experts.down[1:3], experts.down.stacked
        *shape, activation, weighs_inputs = experts.gating
        gating = (*map(float, shape), activation, weighs_inputs)
        pairs = (*routes, *routes.ids.shape, stacked, *map(self.integers, (stacked + 1, stacked + 1, count)))
        rows, gate_up, gated = (self.empty(count, width) for width in (hidden, 2 * inner, inner))
        self.call("sort_pairs", *pairs)
        self.call("permute_pairs", *pairs, *rows_of(rows), *rows_of(x), hidden)
        self.call("grouped_linear", *pairs, *linear_of(gate_up, rows, experts.gate_up, experts.gate_up_bias))
        self._add_lora(gate_up, rows, experts.gate_up_lora, sorted_rows=pairs[-1])
        self.call("gate_pairs", *pairs, *rows_of(gated), *rows_of(gate_up), inner, *gating)
        self.call("grouped_linear", *pairs, *linear_of(rows, gated, experts.down, experts.down_bias))
        self._add_lora(rows, gated, experts.down_lora, sorted_rows=pairs[-1])
        self.call("combine_pairs", *pairs, *rows_of(residual), *rows_of(rows), *rows_of(x), hidden, weighs_inputs)

    def store(self, values: Tensor, cache: PagedCache, batch: Batch) -> None:
        self.call("store_values", len(values), *rows_of(values), *paging_of(cache, batch))

    def recall(self, cache: PagedCache, batch: Batch) -> Tensor:
        output = self.empty(len(batch.slots), cache.layout.value_size)
        self.call("recall_values", len(output), *rows_of(output), *paging_of(cache, batch))
        return output

    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None = None, swish: bool = False) -> None:
        norming = (norm.weight, float(norm.eps), len(norm.weight)) if norm else (None, 0.0, 0)
        self.call("gate_heads", *rows_of(x), *heads_of(gates), *gates.shape, *norming, swish)

    def rotate_and_store(
        self, qkv: Qkv, rope_cache: RopeCache, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        self.call(
            "rotate_and_store", *heads_of(qkv.queries), *heads_of(qkv.keys), *heads_of(qkv.values),
            *qkv.queries.shape[:2], rope_cache.angles, batch.angles, rope_cache.angles.shape[1], rope_cache.interleaved,
            *(norm or (None, None, 0.0)), *paging_of(cache, batch),
        )  # fmt: skip
        return qkv.queries

    def rotate_queries(self, queries: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch) -> Tensor:
        self.call(
            "rotate_queries", *heads_of(queries), *queries.shape, *rotary_of(norm, rope_cache), batch.angles,
            rope_cache.interleaved, batch.positions,
        )  # fmt: skip
        return queries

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
        return self.call_attend(queries, latent_queries, scale, cache, batch, sinks, score_mod)

    def call_attend(
        self, queries: Tensor, latent_queries: Tensor | None, scale: float, cache: PagedCache, batch: Batch,
        sinks: Tensor | None, score_mod: ScoreMod = NO_SCORE_MOD, selected: Tensor | None = None,
        compressed: PagedCache | None = None,
    ) -> Tensor:  # fmt: skip
        """One kernel serves dense and sparse attention."""
        tokens, heads, _ = queries.shape
        output = self.empty(tokens, heads * cache.layout.value_size)
        latent = (None, 0) if latent_queries is None else rows_of(latent_queries)
        self.call(
            "attend", *rows_of(output), *heads_of(queries), *latent, sinks,
            selected, 0 if selected is None else selected.shape[1], heads // cache.layout.heads, float(scale),
            float(score_mod.cap), score_mod.slopes, score_mod.sharpens_after, batch.ahead, *paging_of(cache, batch),
            *(cache_of(compressed) if compressed else ()),
        )  # fmt: skip
        return output

    def mask(self, logits: Tensor, numbers: Tensor, bits: Tensor) -> None:
        self.call("mask", *rows_of(logits), logits.shape[1], numbers, bits, len(logits), bits.shape[1])

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        output = torch.empty(len(logits), dtype=torch.int32)
        noisy = self.empty(*logits.shape)
        self.call("sample", output, *rows_of(logits), *rows_of(noisy), *logits.shape, slots, positions, *table)
        return output

    def ngram_propose(
        self, proposals: Tensor, tokens: Tensor, computed: Tensor, slots: Tensor, shortest: int, longest: int
    ) -> None:
        sizes = len(slots), proposals.shape[1] - 1
        self.call("ngram_propose", proposals, *sizes, tokens, tokens.stride(0), computed, slots, shortest, longest)

    def graph_break(self, work: Callable[[], None]) -> None:
        self._graph.graph_break(work) if self._graph else work()

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        graph = self._graph = CpuGraph(self._native, self._arena)
        try:
            with graph:
                output = forward()
        finally:
            self._graph = None
        graph.end_segment()

        def replay() -> Tensor:
            graph.replay()
            return output

        return output, replay

    def close(self) -> None:
        self._native.close()

    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if gated:
            return self.activate_gated(x, activation)
        if activation:
            self.call("activate_rows", *rows_of(x), *rows_of(x), *x.shape, activation, False)
        return x

    def _add_lora(self, output: Tensor, x: Tensor, lora: LoRAWeights | None, sorted_rows: Argument = None) -> None:
        if lora:
            shrunk, ids = self.empty(len(x), lora.down.outputs), lora.mapping.ids
            self.call("lora_linear", *linear_of(shrunk, x, lora.down), ids, sorted_rows)
            self.call("lora_linear", *linear_of(output, shrunk, lora.up, adds=True), ids, sorted_rows)

    def empty(self, rows: int, columns: int) -> Tensor:
        # Rows have space for whole vectors, and are an odd number of cache lines apart, so they share no cache set.
        stride = round_up(columns, 2 * CACHE_LINE) + CACHE_LINE
        return self._allocate(rows * stride).as_strided((rows, columns), (stride, 1))

    def integers(self, count: int) -> Tensor:
        return self._allocate(count).view(torch.int32)

    def _allocate(self, elements: int) -> Tensor:
        return self._graph.allocate(elements) if self._graph else torch.empty(elements, dtype=torch.float32)

    def call(self, kernel: str, *arguments: Argument) -> None:
        if self._graph:
            self._graph.add(kernel, arguments)
        else:
            self._native.run(self._native.encode(kernel, arguments))
