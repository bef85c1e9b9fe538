"""`ReferenceOps`: every op in plain torch. The other backends inherit what they do not replace."""

import math
import mmap
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from headrace.contract.kv_cache_spec import PageLayout
from headrace.ops.activation import Activation
from headrace.ops.allocations import AllocationRegistry
from headrace.ops.interface import NO_TOKEN, Ops
from headrace.ops.moe_types import Routes, Routing
from headrace.ops.quant import Quantized, QuantScheme
from headrace.ops.reference import attention, matrices
from headrace.ops.reference.moe import choose_experts, run_experts
from headrace.ops.reference.ngram import ngram_propose
from headrace.ops.reference.noise import gumbel
from headrace.ops.threads import Threads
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


def map_zeros(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool) -> Tensor:
    """Host memory straight from the kernel, which backs a page only when it is first written."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only Linux takes advice on huge pages
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


class ReferenceOps(Ops):
    name = "reference"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, colocated_ranks: int = 1, cache_dtype: torch.dtype | None = None
    ) -> None:
        """On a CPU, `colocated_ranks` split the cores evenly."""
        self.device = device
        self.weight_dtype = self.activation_dtype = dtype
        self.cache_dtype = cache_dtype or dtype
        self.weight_allocations, self.cache_allocations = AllocationRegistry(), AllocationRegistry()
        self._colocated_ranks = colocated_ranks

    @cached_property
    def _threads(self) -> Threads:
        return Threads(self._colocated_ranks)

    def adjust_threads(self) -> None:
        if self.device.type == "cpu":
            self._threads.adjust()

    def new_matrix(
        self, outputs: int, inputs: int, stacked: int = 1, scheme: QuantScheme | None = None,
        dtype: torch.dtype | None = None,
    ) -> Matrix:  # fmt: skip
        matrix = self._allocate_matrix(outputs, inputs, stacked, scheme, dtype or self.weight_dtype)
        self.weight_allocations.add(*matrix.tensors)
        return matrix

    def write_matrix(self, matrix: Matrix, first: int, rows: Tensor | Quantized) -> None:
        matrices.write(matrix, first, rows)

    def new_cache(self, layout: PageLayout, pages: int, page_size: int, table: Tensor) -> PagedCache:
        shapes = self._head_shapes(layout, layout.page_entries(page_size))
        keys, values = (self.zeros((pages, layout.heads, *shape), self.cache_format(layout)) for shape in shapes)
        states = self.zeros((pages, layout.state), torch.float32)
        self.cache_allocations.add(keys, values, states)
        return PagedCache(keys, values, table, layout, page_size, states)

    def _allocate_matrix(
        self, outputs: int, inputs: int, stacked: int, scheme: QuantScheme | None, dtype: torch.dtype
    ) -> Matrix:
        return matrices.allocate(outputs, inputs, stacked, scheme, dtype, self.device)

    def _head_shapes(self, layout: PageLayout, entries: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one head's keys in a page, and of its values."""
        return (entries, layout.head_size), (entries, layout.value_size)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu" and all(shape):
            return map_zeros(shape, dtype, huge_pages=False)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        return matrix.data.index_select(0, token_ids)

    def gather(self, x: Tensor, tokens: Tensor) -> Tensor:
        return x.index_select(0, tokens)

    def average(self, x: Tensor, lasts: Tensor, batch: Batch) -> Tensor:
        spans = zip((lasts - batch.positions[lasts]).tolist(), lasts.tolist(), strict=True)
        return torch.stack([x[first : last + 1].float().mean(0) for first, last in spans]).to(x.dtype)

    def norm(self, x: Tensor, norm: Norm, in_place: bool = False, residual: Tensor | None = None) -> Tensor:
        centered = x.float() - x.float().mean(-1, keepdim=True) if norm.centers else x
        output = rms_norm(centered, norm.weight, norm.eps)
        if norm.bias is not None:
            output += norm.bias
        if residual is not None:
            return residual.add_(output)
        return x.copy_(output) if in_place else output.to(x.dtype)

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
        if matrix.data.dtype == torch.float32:
            output = functional.linear(x.float(), matrix.data, None if bias is None else bias.float()).to(x.dtype)
        else:
            x = matrices.round_inputs(x, matrix)
            output = functional.linear(x, matrices.read(matrix, x.dtype), None if bias is None else bias.to(x.dtype))
        if gated:
            return self.activate_gated(output, activation)
        return activation.apply(output) if residual is None else residual.add_(output)

    def activate_gated(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.float().chunk(2, dim=-1)
        return (activation.apply(gate) * up).to(x.dtype)

    def map_loras(self, ids: Tensor, stacked: int) -> LoRAMapping:
        return LoRAMapping(ids)

    def add_lora(
        self, output: Tensor, x: Tensor, lora: LoRAWeights, activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Tensor:  # fmt: skip
        output += matrices.lora_delta(x, lora, lora.mapping.ids.flatten())
        return self.activate_gated(output, activation) if gated else output.copy_(activation.apply(output))

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        output = x.new_empty(len(x), stack.stacked, stack.outputs)
        weights = stack.data.view(stack.stacked, stack.outputs, stack.inputs)
        torch.bmm(x.transpose(0, 1), weights.transpose(1, 2), out=output.transpose(0, 1))
        return output.flatten(1)

    def route(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, routing: Routing, batch: Batch, ids: Tensor
    ) -> Routes:
        logits = functional.linear(x.float(), matrices.read(matrix, torch.float32))
        routes = choose_experts(logits if bias is None else logits + bias, routing, batch)
        return routes._replace(ids=ids.copy_(routes.ids))

    def experts(self, x: Tensor, routes: Routes, experts: Experts, residual: Tensor) -> None:
        residual += run_experts(x, routes, experts)

    def store(self, values: Tensor, cache: PagedCache, batch: Batch) -> None:
        attention.write(cache.values, cache, batch.slots, batch.positions, values[:, None])

    def recall(self, cache: PagedCache, batch: Batch) -> Tensor:
        states = attention.read(cache.values, cache, batch.slots, (batch.positions - 1).clamp_(min=0))
        return states[:, 0].to(cache.values.dtype)

    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None = None, swish: bool = False) -> None:
        heads = rms_norm(x.unflatten(1, (-1, len(norm.weight))), norm.weight, norm.eps) if norm else x
        x.copy_(heads.flatten(1) * (functional.silu if swish else torch.sigmoid)(gates.flatten(1).float()))

    def rotate_and_store(
        self, qkv: Qkv, rope_cache: RopeCache, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        queries, keys, values = qkv
        if norm is not None:
            queries = rms_norm(queries, norm.query_weight, norm.eps)
            keys = rms_norm(keys, norm.key_weight, norm.eps)
        queries, keys = (attention.rotate(each, rope_cache, batch.positions, batch.angles) for each in (queries, keys))
        for pool, new in ((cache.keys, keys), (cache.values, values)):
            attention.write(pool, cache, batch.slots, batch.positions, new)
        return queries.flatten(1).to(values.dtype)

    def rotate_queries(self, queries: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch) -> Tensor:
        normed = rms_norm(queries, norm.weight, norm.eps) if norm else queries
        return attention.rotate(normed, rope_cache, batch.positions, batch.angles).flatten(1).to(queries.dtype)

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
        heads = attention.join_queries(queries, latent_queries, cache)
        return attention.attend(heads, scale, cache, None, batch, sinks, None, score_mod)

    def mask(self, logits: Tensor, numbers: Tensor, bits: Tensor) -> None:
        numbers = numbers[: len(logits)]
        words = bits[numbers.clamp(min=0)].masked_fill_(numbers[:, None] < 0, -1)
        allowed = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=bits.device) & 1
        logits.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        inverse_temperature, top_k, top_p, min_p = table.settings[slots, :, None].unbind(1)
        broken = logits.isnan().any(-1)
        greedy = logits.argmax(-1).masked_fill(broken, NO_TOKEN)
        if not inverse_temperature.any():
            return greedy.int()
        scaled = logits.float() * inverse_temperature
        ranked, order = scaled.sort(dim=-1, descending=True, stable=True)
        probabilities = ranked.softmax(-1)
        rejected = torch.arange(logits.shape[1], device=logits.device) >= top_k
        rejected |= (probabilities.cumsum(-1) - probabilities > top_p) & (top_p < 1)
        rejected |= probabilities < min_p * probabilities[:, :1]
        noisy = scaled + gumbel(table.seeds[slots], positions, logits.shape[1])
        sampled = noisy.masked_fill(rejected.scatter(1, order, rejected), -math.inf).argmax(-1)
        return torch.where((inverse_temperature[:, 0] > 0) & ~broken, sampled, greedy).int()

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1, dtype=torch.float32)

    def ngram_propose(
        self, proposals: Tensor, tokens: Tensor, computed: Tensor, slots: Tensor, shortest: int, longest: int
    ) -> None:
        drafts = proposals.shape[1] - 1
        for proposal, slot in zip(proposals, slots.tolist(), strict=True):
            if slot >= 0:
                proposal.copy_(ngram_propose(tokens[slot, : computed[slot] + 1 + drafts], drafts, shortest, longest))
