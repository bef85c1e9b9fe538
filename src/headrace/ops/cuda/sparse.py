"""Chooses how each expert layer is computed, and launches it. The host never learns the routes."""

from typing import NamedTuple

from torch import Tensor

from headrace.ops.cuda.dense import tuning_tokens
from headrace.ops.cuda.experts import combine_kernel, expert_gemv_kernel, expert_matmul_kernel
from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.hopper.gemm import gemm_for
from headrace.ops.cuda.hopper.gemm_config import UNGATED, GemmProblem, find_problem
from headrace.ops.cuda.lowrank import correct
from headrace.ops.cuda.products import Ending
from headrace.ops.cuda.route import route_kernel, sort_pairs_kernel
from headrace.ops.cuda.tiles import Tile, read_tiles
from headrace.ops.cuda.token import choose_strip
from headrace.ops.cuda.weights import arguments_of
from headrace.ops.operands import Batch, Correction, Experts, Matrix
from headrace.ops.routing import Gating, Routes, Routing
from headrace.ops.sizes import ceil_div

BLOCK = 1024
# By the pairs that an expert gets on average. Most of them should fit one tile, and reading is the cost until the last.
DEFAULT_TILES = (
    (8, Tile(16, 64, 256, 4, 3)),
    (16, Tile(32, 64, 256, 4, 3)),
    (48, Tile(64, 128, 128, 4, 3)),
    (96, Tile(128, 128, 128, 8, 3)),
)
MULTIPLYING_TILE = Tile(128, 256, 128, 8, 4)
DECODING_TILE = Tile(256, 128, 128, 8, 4)


class Product(NamedTuple):
    """One of the two. The first has `gating`."""

    output: Tensor
    x: Tensor
    stack: Matrix
    bias: Tensor | None
    gating: Gating | None
    correction: Correction | None

    @staticmethod
    def both(x: Tensor, routes: Routes, experts: Experts) -> "tuple[Product, Product]":
        gated, outputs = (x.new_empty(routes.ids.numel(), width) for width in (experts.down.inputs, x.shape[1]))
        gating = experts.gating._replace(activation=int(experts.gating.activation))  # type: ignore[arg-type]
        return (
            Product(gated, x, experts.gate_up, experts.gate_up_bias, gating, experts.gate_up_correction),
            Product(outputs, gated, experts.down, experts.down_bias, None, experts.down_correction),
        )

    def name(self, routes: Routes) -> str:
        """In a table of tiles. The two 16-bit formats are equally fast."""
        stack, encoding = self.stack, self.stack.encoding
        form = f"{encoding.code.name.lower()}/{encoding.group} by " if encoding else ""
        shape = f"{routes.ids.shape[1]} of {stack.stacked}x{stack.outputs}x{stack.inputs}"
        return f"{shape} {'gated' if self.gating else 'down'} {form}{8 * self.x.itemsize} bits"


class Sorted(NamedTuple):
    """Pairs, by expert."""

    order: Tensor
    starts: Tensor


def default_tile(pairs: int, stack: Matrix) -> Tile:
    fitting = (tile for most, tile in DEFAULT_TILES if pairs <= most * stack.stacked)
    return next(fitting, DECODING_TILE if stack.encoding else MULTIPLYING_TILE)


class Sparse:
    def __init__(self, gpu: Gpu, batch_invariant: bool) -> None:
        self._gpu = gpu
        self._batch_invariant = batch_invariant
        self._tiles = read_tiles(gpu)

    def route(self, logits: Tensor, routing: Routing, batch: Batch, ids: Tensor) -> Routes:
        (tokens, experts), rule = logits.shape, routing.rule
        width = rule.top_k + rule.shared
        routes = Routes(ids, logits.new_empty(tokens, width))
        route_kernel[(tokens,)](
            *routes, logits, routing.correction, routing.table, None if routing.table is None else batch.token_ids,
            batch.starts, len(batch.starts) - 1, experts, rule._replace(scoring=int(rule.scoring)),  # type: ignore[arg-type]
            *map(next_power_of_two, (rule.groups, experts // rule.groups, width)), num_warps=1, **self._gpu.chain,
        )  # fmt: skip
        return routes

    def experts(self, x: Tensor, routes: Routes, experts: Experts, residual: Tensor) -> None:
        (tokens, hidden), stacked = x.shape, experts.down.stacked
        products = Product.both(x, routes, experts)
        if tokens == 1 and not self._batch_invariant:
            for product in products:
                self._gemv(routes, product)
        else:
            pairs, about = self.sort(routes.ids, stacked), tuning_tokens(x)
            for product in products:
                if problem := self._wgmma_problem(routes, product):
                    gemm_for(self._gpu, problem).grouped(product.output, product.x, product.stack, product.bias, *pairs)
                    continue
                tuned = self._tiles.get(product.name(routes), {}).get(about)
                tile = tuned or default_tile(about * routes.ids.shape[1], product.stack)
                self.multiply(routes, pairs, tile, product)
        combine_kernel[(tokens, ceil_div(hidden, BLOCK))](
            residual, products[1].output, x, *routes, stacked, routes.ids.shape[1], hidden,
            experts.gating.weighs_inputs, BLOCK, **self._gpu.chain,
        )  # fmt: skip

    def _wgmma_problem(self, routes: Routes, product: Product) -> GemmProblem | None:
        """With 16-bit weights, the Triton kernel is as fast."""
        _, x, stack, _, gating, correction = product
        if self._batch_invariant or not self._gpu.wgmma or correction or not stack.encoding:
            return None
        return find_problem(stack, x.dtype, gating is not None, gating or UNGATED, top_k=routes.ids.shape[1])

    def _gains(self, product: Product) -> Tensor | None:
        """What a correction adds to each pair's product. It comes first, since the gating is fused."""
        if product.correction is None:
            return None
        gains = product.x.new_zeros(len(product.output), product.stack.outputs)
        return correct(self._gpu, self._batch_invariant, gains, product.x, product.correction, Ending())

    def _gemv(self, routes: Routes, product: Product) -> None:
        output, x, stack, bias, gating, _ = product
        strip = choose_strip(x, stack)
        expert_gemv_kernel[(ceil_div(stack.outputs, strip.rows), len(output))](
            output, x, *arguments_of(stack), bias, self._gains(product), routes.weights, routes.ids,
            stack.stacked, stack.outputs, stack.inputs, gating, strip, num_warps=strip.warps, **self._gpu.chain,
        )  # fmt: skip

    def sort(self, ids: Tensor, experts: int) -> Sorted:
        count = ids.numel()
        pairs = Sorted(ids.new_empty(count), ids.new_empty(experts + 1))
        block, warps = (BLOCK, 4) if tuning_tokens(ids) <= 256 else (8 * BLOCK, 32)
        sort_pairs_kernel[(experts + 1,)](*pairs, ids, count, block, num_warps=warps, **self._gpu.chain)
        return pairs

    def multiply(self, routes: Routes, pairs: Sorted, tile: Tile, product: Product) -> None:
        (order, starts), (output, x, stack, bias, gating, _), tile = pairs, product, tile.within(self._gpu)
        tiles = len(order) // tile.tokens + min(len(order), stack.stacked)  # each expert adds at most one partly filled
        expert_matmul_kernel[(tiles * ceil_div(stack.outputs, tile.outputs),)](
            output, x, *arguments_of(stack), bias, self._gains(product), routes.weights, order, starts,
            stack.stacked, stack.outputs, stack.inputs, gating, routes.ids.shape[1],
            tile.tokens, tile.outputs, tile.input_bytes // x.itemsize,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.chain,
        )  # fmt: skip
