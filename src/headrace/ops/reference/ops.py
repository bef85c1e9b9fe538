import math
import mmap
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from headrace.contract.cache import CacheSpec
from headrace.ops.interface import Batch, HeadNorm, Matrix, Norm, Ops, PagedCache, SamplerTable
from headrace.ops.reference.noise import gumbel

QUERY_BLOCK = 512  # bounds the attention scores that exist at once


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

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = self.activation_dtype = self.cache_dtype = dtype

    def new_matrix(self, outputs: int, inputs: int) -> Matrix:
        return Matrix(torch.empty(outputs, inputs, dtype=self.weight_dtype, device=self.device), outputs, inputs)

    def write_matrix(self, matrix: Matrix, first: int, rows: Tensor) -> None:
        matrix.data[first : first + len(rows)].copy_(rows)

    def new_cache(self, spec: CacheSpec, pages: int, page_size: int, table: Tensor) -> PagedCache:
        shape = (pages, spec.heads, page_size, spec.head_size)
        keys, values = (self.zeros(shape, self.cache_dtype) for _ in range(2))
        return PagedCache(keys, values, table, spec, page_size)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":
            return map_zeros(shape, dtype, huge_pages=False)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        return matrix.data.index_select(0, token_ids)

    def gather(self, x: Tensor, tokens: Tensor) -> Tensor:
        return x.index_select(0, tokens)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, *norm).to(x.dtype)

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
        output = functional.linear(self.norm(x, norm) if norm else x, matrix.data, bias)
        if gated:
            gate, up = output.float().chunk(2, dim=-1)
            return (functional.silu(gate) * up).to(x.dtype)
        return output if residual is None else residual.add_(output)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        heads = qkv.unflatten(1, (-1, cache.spec.head_size))
        kv_heads = cache.spec.heads
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norm is not None:
            queries = rms_norm(queries, norm.query_weight, norm.eps)
            keys = rms_norm(keys, norm.key_weight, norm.eps)
        cos, sin = angles[batch.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.float().chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        pages = cache.table[batch.slots, batch.positions // cache.page_size].long()
        offsets = batch.positions % cache.page_size
        cache.keys[pages, :, offsets] = rotate(keys).to(cache.keys.dtype)
        cache.values[pages, :, offsets] = values.to(cache.values.dtype)
        return rotate(queries).flatten(1).to(qkv.dtype)

    def attend(self, queries: Tensor, scale: float, cache: PagedCache, batch: Batch) -> Tensor:
        output = torch.zeros_like(queries)
        slots, positions = batch.slots.tolist(), batch.positions.tolist()
        for row_start, row_end in pairwise(batch.starts.tolist()):
            for start in range(row_start, row_end, QUERY_BLOCK):
                block = slice(start, min(start + QUERY_BLOCK, row_end))
                output[block] = _attend_block(queries[block], scale, cache, slots[start], positions[start])
        return output

    def mask(self, logits: Tensor, numbers: Tensor, bits: Tensor) -> None:
        numbers = numbers[: len(logits)]
        words = bits[numbers.clamp(min=0)].masked_fill_(numbers[:, None] < 0, -1)
        allowed = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=bits.device) & 1
        logits.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplerTable) -> Tensor:
        inverse_temperature, top_k, top_p, min_p = table.settings[slots, :, None].unbind(1)
        greedy = logits.argmax(-1)
        if not inverse_temperature.any():
            return greedy.int()
        scaled = logits.float() * inverse_temperature
        ranked, order = scaled.sort(dim=-1, descending=True, stable=True)
        probabilities = ranked.softmax(-1)
        rejected = torch.arange(logits.shape[1], device=logits.device) >= top_k
        rejected |= (probabilities.cumsum(-1) - probabilities > top_p) & (top_p < 1)
        rejected |= probabilities < min_p * probabilities[:, :1]
        noisy = scaled + gumbel(table.seeds[slots], positions, logits.shape[1])
        drawn = noisy.masked_fill(rejected.scatter(1, order, rejected), -math.inf).argmax(-1)
        return torch.where(inverse_temperature[:, 0] > 0, drawn, greedy).int()

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1, dtype=torch.float32)


def _attend_block(queries: Tensor, scale: float, cache: PagedCache, slot: int, position: int) -> Tensor:
    end = position + len(queries)
    window = cache.spec.window or end
    key_positions = torch.arange(max(0, position - window + 1), end, device=queries.device)
    pages = cache.table[slot, key_positions // cache.page_size].long()
    keys = cache.keys[pages, :, key_positions % cache.page_size].float()  # [keys, KV heads, head size]
    values = cache.values[pages, :, key_positions % cache.page_size].float()

    grouped = queries.float().unflatten(1, (cache.spec.heads, -1, cache.spec.head_size))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
    distance = torch.arange(position, end, device=queries.device)[:, None] - key_positions
    weights = scores.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
