"""Times the tiles of an expert layer's two products, and keeps the fastest for each number of tokens."""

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
# Outputs, bytes of a token's inputs, and stages.
BREADTHS = ((64, 256, 3), (64, 256, 5), (128, 128, 3), (128, 128, 4), (128, 256, 3), (256, 128, 4))
NOISE = 1.02  # the last choice is kept unless it is slower by more, since each new tile is one more compile


class Layer(NamedTuple):
    routes: int  # of a token
    experts: int
    hidden: int
    inner: int
    gate_up: QuantScheme | None = None
    down: QuantScheme | None = None

    def make_up(self, ops: CudaOps) -> Experts:
        """Random weights, since a card multiplies zeros faster."""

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
    product: str
    tokens: int
    tile: Tile
    seconds: float
    default_seconds: float


class Trial(NamedTuple):
    routes: Routes
    pairs: SortedPairs
    product: GroupedGemm


def tune(ops: CudaOps, layer: Layer) -> Iterator[Timing]:
    """Routes are drawn evenly."""
    experts, width = layer.make_up(ops), layer.routes
    chosen: dict[str, Tile] = {}
    for about in (2 << power for power in range(MANY_TOKENS.bit_length() - 1)):
        tokens = about if about < MANY_TOKENS else 2 * about  # the last stands for all that are larger
        x = torch.randn(tokens, experts.gate_up.inputs, dtype=ops.activation_dtype, device=ops.device)
        for trials in zip(*(_trials(ops, x, experts, width) for _ in range(BATCHES)), strict=True):
            routes, _, product = trials[0]
            name, default = product.name(routes), default_tile(about * width, product.stack).within(ops.gpu)
            last = chosen.get(name, default)
            tiles = {default, last, *(each.within(ops.gpu) for each in candidates(tokens * width, product.stack))}
            times = {tile: _time(ops, trials, tile) for tile in sorted(tiles)}
            best = min(times, key=times.__getitem__)
            chosen[name] = last if times[last] <= NOISE * times[best] else best
            yield Timing(name, about, chosen[name], times[chosen[name]], times[default])


def candidates(pairs: int, stack: Matrix) -> Iterator[Tile]:
    """Heights from an expert's average pairs to twice that, with sums that fit in registers."""
    average = next_power_of_two(max(1, pairs // stack.stacked))
    heights = {min(max(height, 16), 256 if stack.scheme else 128) for height in (average, 2 * average)}
    for tokens, (outputs, size, stages) in itertools.product(heights, BREADTHS):
        if tokens * outputs <= 128 * 256 and (outputs > 64 or tokens <= 64):
            yield Tile(tokens, outputs, size, 8 if tokens * outputs > 8192 or outputs > 128 else 4, stages)


def _trials(ops: CudaOps, x: Tensor, experts: Experts, width: int) -> Iterator[Trial]:
    stacked = experts.down.stacked
    weights, ids = torch.rand(len(x), max(stacked, width), device=ops.device).topk(width)
    routes = Routes(ids.int(), weights)
    pairs = ops.sparse.sort(routes.ids, stacked)
    return (Trial(routes, pairs, product) for product in GroupedGemm.both(x, routes, experts))


def _time(ops: CudaOps, trials: tuple[Trial, ...], tile: Tile) -> float:
    def run() -> Tensor:
        for routes, pairs, product in trials:
            ops.sparse.multiply(routes, pairs, tile, product)
        return product.output

    try:
        run()  # compiles
    except OutOfResources:
        return float("inf")
    return best_time(ops.capture(run)[1], ops.device, trials=2, repeats=2) / len(trials)
