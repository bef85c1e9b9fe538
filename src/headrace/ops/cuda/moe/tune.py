"""Autotunes the tiles of a MoE layer's two grouped GEMMs: keeps the fastest for each number of tokens."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from headrace.ops.cuda.gpu import next_power_of_two
from headrace.ops.cuda.moe.dispatch import GroupedGemm, SortedPairs, default_tile
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.cuda.tiles import Tile
from headrace.ops.interface import MANY_TOKENS
from headrace.ops.moe_types import Routes
from headrace.ops.quant import QuantScheme
from headrace.ops.timing import best_time
from headrace.ops.types import Experts, Matrix

BATCHES = 4  # each with routes of its own, or the weights of a few tokens would stay in L2
# BLOCK_N, BLOCK_K in bytes, and stages.
N_K_STAGES = ((64, 256, 3), (64, 256, 5), (128, 128, 3), (128, 128, 4), (128, 256, 3), (256, 128, 4))
NOISE = 1.02  # the last choice is kept unless it is slower by more, since each new tile is one more compile


class Layer(NamedTuple):
    routes: int  # of a token
    experts: int
    hidden: int
    inner: int
    gate_up: QuantScheme | None = None
    down: QuantScheme | None = None

    def make_up(self, ops: CudaOps) -> Experts:
        """Random weights, since a GPU multiplies zeros faster."""

        def stack(outputs: int, inputs: int, scheme: QuantScheme | None) -> Matrix:
            matrix = ops.new_matrix(outputs, inputs, self.experts, scheme)
            if matrix.scheme:
                matrix.data.random_(0x78)  # no NaN
            for part in (matrix.scales, matrix.zeros) if matrix.scheme else (matrix.data,):
                if part is not None:
                    part.normal_(0, 1e-4 if matrix.scheme else 0.02)
            return matrix

        return Experts(stack(2 * self.inner, self.hidden, self.gate_up), stack(self.hidden, self.inner, self.down))


class Timing(NamedTuple):
    gemm: str
    tokens: int
    tile: Tile
    seconds: float
    default_seconds: float


class Workload(NamedTuple):
    routes: Routes
    pairs: SortedPairs
    gemm: GroupedGemm


def tune(ops: CudaOps, layer: Layer) -> Iterator[Timing]:
    """Routing is uniformly random."""
    experts, width = layer.make_up(ops), layer.routes
    chosen: dict[str, Tile] = {}
    for bucket in (2 << power for power in range(MANY_TOKENS.bit_length() - 1)):
        tokens = bucket if bucket < MANY_TOKENS else 2 * bucket  # the last stands for all that are larger
        x = torch.randn(tokens, experts.gate_up.inputs, dtype=ops.activation_dtype, device=ops.device)
        for workloads in zip(*(_workloads(ops, x, experts, width) for _ in range(BATCHES)), strict=True):
            routes, _, gemm = workloads[0]
            name, default = gemm.name(routes), default_tile(bucket * width, gemm.stack).within(ops.gpu)
            last = chosen.get(name, default)
            tiles = {default, last, *(each.within(ops.gpu) for each in candidates(tokens * width, gemm.stack))}
            times = {tile: _time(ops, workloads, tile) for tile in sorted(tiles)}
            best = min(times, key=times.__getitem__)
            chosen[name] = last if times[last] <= NOISE * times[best] else best
            yield Timing(name, bucket, chosen[name], times[chosen[name]], times[default])


def candidates(pairs: int, stack: Matrix) -> Iterator[Tile]:
    """BLOCK_M from an expert's average pairs to twice that, with sums that fit in registers."""
    average = next_power_of_two(max(1, pairs // stack.stacked))
    block_ms = {min(max(rows, 16), 256 if stack.scheme else 128) for rows in (average, 2 * average)}
    for block_m, (block_n, k_bytes, stages) in itertools.product(block_ms, N_K_STAGES):
        if block_m * block_n <= 128 * 256 and (block_n > 64 or block_m <= 64):
            yield Tile(block_m, block_n, k_bytes, 8 if block_m * block_n > 8192 or block_n > 128 else 4, stages)


def _workloads(ops: CudaOps, x: Tensor, experts: Experts, width: int) -> Iterator[Workload]:
    stacked = experts.down.stacked
    weights, ids = torch.rand(len(x), max(stacked, width), device=ops.device).topk(width)
    routes = Routes(ids.int(), weights)
    pairs = ops.moe.sort(routes.ids, stacked)
    return (Workload(routes, pairs, gemm) for gemm in GroupedGemm.both(x, routes, experts))


def _time(ops: CudaOps, workloads: tuple[Workload, ...], tile: Tile) -> float:
    def run() -> Tensor:
        for routes, pairs, gemm in workloads:
            ops.moe.grouped_gemm(routes, pairs, tile, gemm)
        return gemm.output

    try:
        run()  # compiles
    except OutOfResources:
        return float("inf")
    return best_time(ops.capture(run)[1], ops.device, trials=2, repeats=2) / len(workloads)
