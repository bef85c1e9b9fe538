"""Chooses how each expert layer is computed, and launches it. The host never learns the routes."""

from torch import Tensor

from headrace.ops.cuda.dense import Tile, choose_strip, fit_encoding
from headrace.ops.cuda.experts import combine_kernel, expert_gemv_kernel, expert_matmul_kernel
from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.route import route_kernel, sort_pairs_kernel
from headrace.ops.cuda.weights import arguments_of
from headrace.ops.interface import Batch, Experts, Matrix
from headrace.ops.routing import Gating, Routes, Routing
from headrace.ops.sizes import ceil_div

READING_TILE = Tile(64, 64, 256, 4, 3)
MULTIPLYING_TILE = Tile(128, 256, 128, 8, 4)
BLOCK = 1024


class Sparse:
    def __init__(self, gpu: Gpu, batch_invariant: bool) -> None:
        self._gpu = gpu
        self._batch_invariant = batch_invariant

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
        pairs = routes.ids.numel()
        gated, outputs = x.new_empty(pairs, experts.down.inputs), x.new_empty(pairs, hidden)
        products = (
            (gated, x, experts.gate_up, experts.gate_up_bias, experts.gating),
            (outputs, gated, experts.down, experts.down_bias, None),
        )
        if tokens == 1 and not self._batch_invariant:
            for product in products:
                self._gemv(routes, *product)
        else:
            order, starts = routes.ids.new_empty(pairs), routes.ids.new_empty(stacked + 1)
            sort_pairs_kernel[(stacked + 1,)](order, starts, routes.ids, pairs, BLOCK, **self._gpu.chain)
            crowded = pairs >= MULTIPLYING_TILE.tokens * stacked
            for product in products:
                self._matmul(routes, order, starts, MULTIPLYING_TILE if crowded else READING_TILE, *product)
        combine_kernel[(tokens, ceil_div(hidden, BLOCK))](
            residual, outputs, x, *routes, stacked, routes.ids.shape[1], hidden, experts.gating.weighs_inputs, BLOCK,
            **self._gpu.chain,
        )  # fmt: skip

    def _gemv(
        self, routes: Routes, output: Tensor, x: Tensor, stack: Matrix, bias: Tensor | None, gating: Gating | None
    ) -> None:
        rows, columns, warps = choose_strip(stack.inputs)
        expert_gemv_kernel[(ceil_div(stack.outputs, rows), len(output))](
            output, x, *arguments_of(stack), bias, routes.weights, routes.ids,
            stack.stacked, stack.outputs, stack.inputs, gating, rows, columns, num_warps=warps, **self._gpu.chain,
        )  # fmt: skip

    def _matmul(
        self, routes: Routes, order: Tensor, starts: Tensor, tile: Tile,
        output: Tensor, x: Tensor, stack: Matrix, bias: Tensor | None, gating: Gating | None,
    ) -> None:  # fmt: skip
        tile = fit_encoding(tile._replace(stages=min(tile.stages, self._gpu.shared_bytes // tile.stage_bytes)), stack)
        tiles = len(order) // tile.tokens + min(len(order), stack.stacked)  # each expert adds at most one partly filled
        expert_matmul_kernel[(tiles * ceil_div(stack.outputs, tile.outputs),)](
            output, x, *arguments_of(stack), bias, routes.weights, order, starts,
            stack.stacked, stack.outputs, stack.inputs, gating, routes.ids.shape[1],
            tile.tokens, tile.outputs, tile.input_bytes // x.itemsize,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.chain,
        )  # fmt: skip
