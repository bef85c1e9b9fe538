"""`CpuOps`: calls the C kernels by name. A call's keywords are the fields of that kernel's struct."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import PageLayout
from headrace.ops.activation import Activation
from headrace.ops.cpu.arguments import batch_of, cache_of, heads_of, linear_of, matrix_of, rotary_of, rows_of
from headrace.ops.cpu.build import build
from headrace.ops.cpu.custom.compressed_kv import CpuCompressedKVOps
from headrace.ops.cpu.custom.gated_delta import CpuGatedDeltaOps
from headrace.ops.cpu.custom.hyper_connections import CpuHyperConnectionOps
from headrace.ops.cpu.custom.sparse_attention import CpuSparseAttentionOps
from headrace.ops.cpu.graph import Arena, CpuGraph
from headrace.ops.cpu.library import Native
from headrace.ops.cpu.matrices import Matrices
from headrace.ops.cpu.structs import Fields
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
BLOCK_FLOATS = 11  # the size of integer_gemm.c's InputBlock
CACHE_LINE = 16  # in float32 elements


class CpuOps(ReferenceOps):
    name = "cpu"
    page_multiple = KEY_RUN
    batch_invariant = True
    custom_ops = (CpuCompressedKVOps, CpuGatedDeltaOps, CpuHyperConnectionOps, CpuSparseAttentionOps)

    def __init__(
        self,
        dtype: torch.dtype,
        library: Path | None = None,
        colocated_ranks: int = 1,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        if cache_dtype is None:
            cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        super().__init__(torch.device("cpu"), dtype, colocated_ranks, cache_dtype)
        self.activation_dtype = torch.float32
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
        self.cache_allocations.add(exponents)
        return cache._replace(states=exponents)

    def _head_shapes(self, layout: PageLayout, entries: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (entries // KEY_RUN, layout.head_size, KEY_RUN), (entries, round_up(layout.value_size, KEY_RUN))

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        output = self.empty(len(token_ids), matrix.inputs)
        self.call("embed", output=rows_of(output), matrix=matrix_of(matrix), token_ids=token_ids, tokens=len(token_ids))
        return output

    def gather(self, x: Tensor, tokens: Tensor) -> Tensor:
        rows = super().gather(x, tokens)
        return self.empty(*rows.shape).copy_(rows) if rows.is_floating_point() else rows

    def average(self, x: Tensor, lasts: Tensor, batch: Batch) -> Tensor:
        rows, width = len(lasts), x.shape[1]
        output = self.empty(rows, width)
        self.call(
            "average",
            output=rows_of(output),
            rows=rows,
            width=width,
            x=rows_of(x),
            lasts=lasts,
            positions=batch.positions,
        )
        return output

    def norm(self, x: Tensor, norm: Norm, in_place: bool = False, residual: Tensor | None = None) -> Tensor:
        (tokens, width), adds = x.shape, residual is not None
        output = residual if residual is not None else x if in_place else self.empty(tokens, width)
        self.call("norm", output=rows_of(output), x=rows_of(x), **norm._asdict(), adds=adds, tokens=tokens, width=width)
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
        self.call("linear", **self._linear_of(output, x, matrix, bias, adds=residual is not None))
        return self._activate(output, activation, gated)

    def add_lora(
        self, output: Tensor, x: Tensor, lora: LoRAWeights, activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Tensor:  # fmt: skip
        self._add_lora(output, x, lora)
        return self._activate(output, activation, gated)

    def activate_gated(self, x: Tensor, activation: Activation) -> Tensor:
        output = self.empty(len(x), x.shape[1] // 2)
        self._activate_rows(output, x, activation, gated=True)
        return output

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        output = self.empty(len(x), stack.stacked * stack.outputs)
        self.call(
            "linear_by_head", first=linear_of(output, x[:, 0], stack), head_stride=x.stride(1), heads=stack.stacked
        )
        return output

    def route(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, routing: Routing, batch: Batch, ids: Tensor
    ) -> Routes:
        logits = self.linear(x, matrix, bias)
        routes = Routes(ids, self._allocate(ids.numel()).view(ids.shape))
        self.call(
            "route",
            **routes._asdict(),
            logits=rows_of(logits),
            tokens=len(logits),
            experts=logits.shape[1],
            live_tokens=batch.starts[-1:],
            token_ids=batch.token_ids,
            correction_bias=routing.correction_bias,
            table=routing.table,
            **routing.rule._asdict(),
        )
        return routes

    def experts(self, x: Tensor, routes: Routes, experts: Experts, residual: Tensor) -> None:
        (tokens, width), (hidden, inner), stacked = routes.ids.shape, experts.down[1:3], experts.down.stacked
        gating = experts.gating._asdict()
        weighs_inputs = gating.pop("weighs_inputs")
        starts, busy, sorted_rows = map(self.integers, (stacked + 1, stacked + 1, tokens * width))
        pairs = dict(
            routes._asdict(), tokens=tokens, width=width, experts=stacked, starts=starts, busy=busy, rows=sorted_rows
        )
        rows, gate_up, gated = (self.empty(tokens * width, columns) for columns in (hidden, 2 * inner, inner))
        self.call("sort_pairs", **pairs)
        self.call("permute_pairs", pairs=pairs, sorted=rows_of(rows), x=rows_of(x), size=hidden)
        self.call(
            "grouped_linear", pairs=pairs, all=self._linear_of(gate_up, rows, experts.gate_up, experts.gate_up_bias)
        )
        self._add_lora(gate_up, rows, experts.gate_up_lora, sorted_rows)
        self.call(
            "gate_pairs",
            pairs=pairs,
            output=rows_of(gated),
            x=rows_of(gate_up),
            size=inner,
            gating=gating,
            weighs_inputs=weighs_inputs,
        )
        self.call("grouped_linear", pairs=pairs, all=self._linear_of(rows, gated, experts.down, experts.down_bias))
        self._add_lora(rows, gated, experts.down_lora, sorted_rows)
        self.call(
            "combine_pairs",
            pairs=pairs,
            residual=rows_of(residual),
            sorted=rows_of(rows),
            x=rows_of(x),
            size=hidden,
            weighs_inputs=weighs_inputs,
        )

    def store(self, values: Tensor, cache: PagedCache, batch: Batch) -> None:
        self.call(
            "store_values", tokens=len(values), values=rows_of(values), cache=cache_of(cache), batch=batch_of(batch)
        )

    def recall(self, cache: PagedCache, batch: Batch) -> Tensor:
        output = self.empty(len(batch.slots), cache.layout.value_size)
        self.call(
            "recall_values", tokens=len(output), values=rows_of(output), cache=cache_of(cache), batch=batch_of(batch)
        )
        return output

    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None = None, swish: bool = False) -> None:
        tokens, parts, part_size = gates.shape
        weight, eps, head_size = (norm.weight, norm.eps, len(norm.weight)) if norm else (None, 0.0, 0)
        self.call(
            "gate_heads",
            x=rows_of(x),
            gates=heads_of(gates),
            tokens=tokens,
            parts=parts,
            part_size=part_size,
            weight=weight,
            eps=eps,
            head_size=head_size,
            swish=swish,
        )

    def rotate_and_store(
        self, qkv: Qkv, rope_cache: RopeCache, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        tokens, query_heads, _ = qkv.queries.shape
        query_weight, key_weight, eps = norm or (None, None, 0.0)
        self.call(
            "rotate_and_store",
            queries=heads_of(qkv.queries),
            keys=heads_of(qkv.keys),
            values=heads_of(qkv.values),
            tokens=tokens,
            query_heads=query_heads,
            angles=rope_cache.angles,
            own_angles=batch.angles,
            rotary_dim=rope_cache.angles.shape[1],
            interleaved=rope_cache.interleaved,
            query_weight=query_weight,
            key_weight=key_weight,
            eps=eps,
            cache=cache_of(cache),
            batch=batch_of(batch),
        )
        return qkv.queries

    def rotate_queries(self, queries: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch) -> Tensor:
        tokens, heads, head_size = queries.shape
        self.call(
            "rotate_queries",
            queries=heads_of(queries),
            tokens=tokens,
            heads=heads,
            head_size=head_size,
            **rotary_of(norm, rope_cache),
            own_angles=batch.angles,
            interleaved=rope_cache.interleaved,
            positions=batch.positions,
        )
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
        self.call(
            "attend",
            output=rows_of(output),
            queries=heads_of(queries),
            latent_queries=None if latent_queries is None else rows_of(latent_queries),
            sinks=sinks,
            selected=selected,
            budget=0 if selected is None else selected.shape[1],
            group=heads // cache.layout.heads,
            scale=scale,
            **score_mod._asdict(),
            ahead=batch.ahead,
            cache=cache_of(cache),
            batch=batch_of(batch),
            compressed=cache_of(compressed) if compressed else None,
        )
        return output

    def mask(self, logits: Tensor, numbers: Tensor, bits: Tensor) -> None:
        samples, vocab = logits.shape
        self.call(
            "mask",
            logits=rows_of(logits),
            vocab=vocab,
            numbers=numbers,
            bits=bits,
            samples=samples,
            words=bits.shape[1],
        )

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        samples, vocab = logits.shape
        output, noisy = torch.empty(samples, dtype=torch.int32), self.empty(samples, vocab)
        self.call(
            "sample",
            output=output,
            logits=rows_of(logits),
            noisy=rows_of(noisy),
            samples=samples,
            vocab=vocab,
            slots=slots,
            positions=positions,
            **table._asdict(),
        )
        return output

    def ngram_propose(
        self, proposals: Tensor, tokens: Tensor, computed: Tensor, slots: Tensor, shortest: int, longest: int
    ) -> None:
        self.call(
            "ngram_propose",
            proposals=proposals,
            rows=len(slots),
            drafts=proposals.shape[1] - 1,
            tokens=tokens,
            tokens_stride=tokens.stride(0),
            computed=computed,
            slots=slots,
            shortest=shortest,
            longest=longest,
        )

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

    def _linear_of(self, output: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None, adds: bool = False) -> Fields:
        """For an integer GEMM it first rounds `x`."""
        if matrix.scheme and (block := matrix.scheme.input_block):
            tokens, inputs = x.shape
            blocks = self.empty(tokens, inputs // block * BLOCK_FLOATS)
            self.call("quantize_inputs", blocks=rows_of(blocks), x=rows_of(x), tokens=tokens, matrix=matrix_of(matrix))
            x = blocks
        return linear_of(output, x, matrix, bias, adds)

    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if gated:
            return self.activate_gated(x, activation)
        if activation:
            self._activate_rows(x, x, activation, gated=False)
        return x

    def _activate_rows(self, output: Tensor, x: Tensor, activation: Activation, gated: bool) -> None:
        tokens, width = output.shape
        self.call(
            "activate_rows",
            output=rows_of(output),
            x=rows_of(x),
            tokens=tokens,
            width=width,
            activation=activation,
            gated=gated,
        )

    def _add_lora(self, output: Tensor, x: Tensor, lora: LoRAWeights | None, sorted_rows: Tensor | None = None) -> None:
        if lora:
            shrunk, ids = self.empty(len(x), lora.down.outputs), lora.mapping.ids
            self.call("lora_linear", all=linear_of(shrunk, x, lora.down), ids=ids, row_map=sorted_rows)
            self.call("lora_linear", all=linear_of(output, shrunk, lora.up, adds=True), ids=ids, row_map=sorted_rows)

    def empty(self, rows: int, columns: int) -> Tensor:
        # Rows have space for whole vectors, and are an odd number of cache lines apart, so they share no cache set.
        stride = round_up(columns, 2 * CACHE_LINE) + CACHE_LINE
        return self._allocate(rows * stride).as_strided((rows, columns), (stride, 1))

    def integers(self, count: int) -> Tensor:
        return self._allocate(count).view(torch.int32)

    def _allocate(self, elements: int) -> Tensor:
        return self._graph.allocate(elements) if self._graph else torch.empty(elements, dtype=torch.float32)

    def call(self, kernel: str, **arguments: Any) -> None:
        if self._graph:
            self._graph.add(kernel, arguments)
        else:
            self._native.call(kernel, arguments)
