"""`CudaOps`: launches the GPU kernels. Storage and the embedding are torch's own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headrace.ops.activation import Activation
from headrace.ops.cuda import dispatch
from headrace.ops.cuda.attention.call import Counters, attention_call, query_parts
from headrace.ops.cuda.attention.mla import ExpandedMla
from headrace.ops.cuda.attention.rope_store import BLOCK_HEADS, Shapes, rotate_and_store_kernel, rotate_queries_kernel
from headrace.ops.cuda.attention.value_cache import recall_kernel, store_kernel, values_of
from headrace.ops.cuda.custom.compressed_kv import CudaCompressedKVOps
from headrace.ops.cuda.custom.gated_delta import CudaGatedDeltaOps
from headrace.ops.cuda.custom.hyper_connections import CudaHyperConnectionOps
from headrace.ops.cuda.custom.sparse_attention import CudaSparseAttentionOps
from headrace.ops.cuda.fp8 import as_bytes
from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.gemm.dequant import arguments_of
from headrace.ops.cuda.gemm.matmul import Epilogue, by_head_kernel
from headrace.ops.cuda.gpu import Gpu, describe, next_power_of_two
from headrace.ops.cuda.graphs import Graphs
from headrace.ops.cuda.lora import add_lora
from headrace.ops.cuda.moe.call import gate_up_and_down
from headrace.ops.cuda.moe.grouped_gemm import combine_kernel
from headrace.ops.cuda.moe.topk import SortedPairs, route
from headrace.ops.cuda.ngram import ngram_propose_kernel
from headrace.ops.cuda.norm_activation import activate_outputs, apply_norm, average_rows
from headrace.ops.cuda.output_gate import gate
from headrace.ops.cuda.sampler import filter_kernel, log_softmax_kernel, mask_kernel, sample_blocks_kernel
from headrace.ops.moe_types import Routes, Routing
from headrace.ops.reference import ReferenceOps
from headrace.ops.sizes import ceil_div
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

SAMPLER_BLOCK = 4096


class CudaOps(ReferenceOps):
    name = "cuda"
    captures_at_startup = True
    custom_ops = (CudaCompressedKVOps, CudaGatedDeltaOps, CudaHyperConnectionOps, CudaSparseAttentionOps)

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        batch_invariant: bool = False,
        gpu: Gpu | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        """`device` is a CPU only in tests, which interpret the kernels or compile them for a `gpu` that is absent."""
        super().__init__(device, dtype, cache_dtype=cache_dtype)
        self.batch_invariant = batch_invariant
        self.gpu = gpu or describe(device)
        self._attention_call = partial(attention_call, self.gpu, batch_invariant, Counters.on(device))
        self._graphs = Graphs(device, dtype)

    def average(self, x: Tensor, lasts: Tensor, batch: Batch) -> Tensor:
        return average_rows(self.gpu, x, lasts, batch.positions)

    def norm(self, x: Tensor, norm: Norm, in_place: bool = False, residual: Tensor | None = None) -> Tensor:
        return apply_norm(self.gpu, x, norm, in_place, residual)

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
        epilogue = Epilogue(int(activation), gated, residual is not None)
        return dispatch.linear(GemmCall(self.gpu, self.batch_invariant, x, matrix, bias, norm, epilogue, residual))

    def activate_gated(self, x: Tensor, activation: Activation) -> Tensor:
        return activate_outputs(self.gpu, x, int(activation), gated=True)

    def map_loras(self, ids: Tensor, stacked: int) -> LoRAMapping:
        return LoRAMapping(ids, *SortedPairs(self.gpu, ids, stacked + 1).order_and_starts)

    def add_lora(
        self, output: Tensor, x: Tensor, lora: LoRAWeights, activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Tensor:  # fmt: skip
        return add_lora(self.gpu, self.batch_invariant, output, x, lora, Epilogue(int(activation), gated))

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        output, block = x.new_empty(len(x), stack.stacked * stack.outputs), 64
        by_head_kernel[(ceil_div(len(x), block), ceil_div(stack.outputs, block), stack.stacked)](
            output, x, *arguments_of(stack), len(x), *x.stride()[:2], stack.outputs, stack.inputs, block,
            num_stages=2, **self.gpu.pdl,
        )  # fmt: skip
        return output

    def route(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, routing: Routing, batch: Batch, ids: Tensor
    ) -> Routes:
        return route(self.gpu, self.float32_gemm(x, matrix, bias), routing, batch, ids)

    def experts(self, x: Tensor, routes: Routes, experts: Experts, residual: Tensor) -> None:
        gate_up, down = gate_up_and_down(self.gpu, self.batch_invariant, x, routes, experts)
        dispatch.grouped_gemm(gate_up)
        dispatch.grouped_gemm(down)
        (tokens, hidden), block = x.shape, 1024
        combine_kernel[(tokens, ceil_div(hidden, block))](
            residual, down.output, x, *routes, experts.down.stacked, routes.ids.shape[1], hidden,
            experts.gating.weighs_inputs, block, **self.gpu.pdl,
        )  # fmt: skip

    def store(self, values: Tensor, cache: PagedCache, batch: Batch) -> None:
        tokens, size = values.shape
        store_kernel[(tokens,)](
            values, values_of(cache), cache.scales, batch.slots, batch.positions, values.stride(0), cache.page_size,
            size, next_power_of_two(size), **self.gpu.pdl,
        )  # fmt: skip

    def recall(self, cache: PagedCache, batch: Batch) -> Tensor:
        tokens, size = len(batch.slots), cache.layout.value_size
        output = cache.values.new_empty(tokens, size)
        recall_kernel[(tokens,)](
            output, values_of(cache), batch.slots, batch.positions, cache.page_size, size, next_power_of_two(size),
            **self.gpu.pdl,
        )  # fmt: skip
        return output

    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None = None, swish: bool = False) -> None:
        gate(self.gpu, x, gates, norm, swish)

    def rotate_and_store(
        self, qkv: Qkv, rope_cache: RopeCache, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        (tokens, heads, size), layout = qkv.queries.shape, cache.layout
        queries = qkv.queries.new_empty(tokens, heads * size)
        strides = (*qkv.queries.stride()[:2], *qkv.keys.stride()[:2], *qkv.values.stride()[:2])
        angles = rope_cache.angles if batch.angles is None else batch.angles
        rotary = (angles.shape[1], rope_cache.interleaved, batch.angles is not None)
        blocks = ceil_div(heads, BLOCK_HEADS.value) + ceil_div(layout.heads, BLOCK_HEADS.value)
        rotate_and_store_kernel[(tokens * blocks,)](
            queries, tuple(qkv), angles, *(norm or (None, None, 0.0)),
            as_bytes(cache.keys), as_bytes(cache.values),
            cache.table, cache.table.stride(0), cache.scales, batch.slots, batch.positions, strides,
            Shapes(heads, layout.heads, size, layout.value_size, cache.page_size, *rotary),
            next_power_of_two(size // 2), next_power_of_two(layout.value_size or 1), num_warps=2, **self.gpu.pdl,
        )  # fmt: skip
        return queries

    def rotate_queries(self, queries: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch) -> Tensor:
        tokens, heads, size = queries.shape
        output = queries.new_empty(tokens, heads * size)
        angles = rope_cache.angles if batch.angles is None else batch.angles
        shapes = Shapes(heads, 0, size, 0, 0, angles.shape[1], rope_cache.interleaved, batch.angles is not None)
        rotate_queries_kernel[(tokens * ceil_div(heads, BLOCK_HEADS.value),)](
            output, queries, angles, *((norm.weight, norm.eps) if norm else (None, 0.0)), batch.positions,
            queries.stride()[:2], shapes, next_power_of_two(size // 2), num_warps=2, **self.gpu.pdl,
        )  # fmt: skip
        return output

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
        parts = query_parts(queries, latent_queries, cache)
        call = self._attention_call(parts, scale, cache, batch, sinks, score_mod)
        return dispatch.attend(call)

    def attend_mla(
        self, nope_queries: Tensor, rope_queries: Tensor, w_k: Matrix, w_v: Matrix, scale: float, cache: PagedCache,
        batch: Batch,
    ) -> Tensor:  # fmt: skip
        if self.batch_invariant or not (self.gpu.wgmma and (mla := ExpandedMla(self.gpu, cache, batch, w_k, w_v)).pays):
            return super().attend_mla(nope_queries, rope_queries, w_k, w_v, scale, cache, batch)
        by_head, expanded = (w_k.stacked, -1), mla.choose_rows()
        call = self._attention_call((rope_queries, self.linear_by_head(nope_queries, w_k)), scale, cache, batch)
        output = self.linear_by_head(dispatch.attend(call._replace(expanded=expanded)).unflatten(1, by_head), w_v)
        call = call._replace(output=output, queries=())  # the latents are larger than the scratch cache that comes next
        queries = torch.cat([nope_queries, rope_queries.unflatten(1, by_head)], dim=2)
        mla.attend(call, output.unflatten(1, by_head), queries)
        return output

    def mask(self, logits: Tensor, numbers: Tensor, bits: Tensor) -> None:
        vocab = logits.shape[1]
        mask_kernel[(len(logits), ceil_div(vocab, SAMPLER_BLOCK))](logits, numbers, bits, vocab, SAMPLER_BLOCK)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        if self.batch_invariant:  # the format decides the order of sums, and another row may have changed the format
            logits = logits.float()
        samples, vocab = logits.shape
        blocks = ceil_div(vocab, SAMPLER_BLOCK)
        output = logits.new_empty(samples, dtype=torch.int32)
        winners = logits.new_empty(samples, blocks, dtype=torch.int32)
        summaries = logits.new_empty(samples, blocks, 3, dtype=torch.float32)
        shared = (winners, summaries, logits, slots, positions, *table, vocab)
        sample_blocks_kernel[(samples, blocks)](*shared, SAMPLER_BLOCK, num_warps=8)
        filter_kernel[(samples,)](
            output, *shared, blocks, next_power_of_two(blocks), 4 * SAMPLER_BLOCK, num_warps=self.gpu.most_warps
        )
        return output

    def log_softmax(self, logits: Tensor) -> Tensor:
        """torch's own sums a row in an order that depends on the row's address."""
        output = torch.empty_like(logits, dtype=torch.float32)
        log_softmax_kernel[(len(logits),)](output, logits, logits.shape[1], 2 * SAMPLER_BLOCK, num_warps=16)
        return output

    def ngram_propose(
        self, proposals: Tensor, tokens: Tensor, computed: Tensor, slots: Tensor, shortest: int, longest: int
    ) -> None:
        drafts = proposals.shape[1] - 1
        ngram_propose_kernel[(len(slots),)](
            proposals, tokens, tokens.stride(0), computed, slots, shortest, longest, drafts, next_power_of_two(drafts),
            SAMPLER_BLOCK, num_warps=16,
        )  # fmt: skip

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        graph = self._graphs.add(forward)
        return graph.replay(), graph.replay

    def graph_break(self, work: Callable[[], None]) -> None:
        self._graphs.graph_break(work)

    def drop_graphs(self) -> None:
        self._graphs.drop()

    def close(self) -> None:
        self._graphs.drop()  # NCCL ends no communicator while a graph refers to it

    def float32_gemm(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        return dispatch.linear(GemmCall(self.gpu, self.batch_invariant, x, matrix, bias, output_dtype=torch.float32))
