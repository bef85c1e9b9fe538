"""Chooses the fused MoE kernels for each layer, and launches them. The top-k ids never reach the host."""

from typing import NamedTuple

from torch import Tensor

from headrace.ops.cuda.gemm.call import tuning_tokens
from headrace.ops.cuda.gemm.dequant import arguments_of
from headrace.ops.cuda.gemm.gemv import choose_gemv_config
from headrace.ops.cuda.gemm.matmul import Epilogue
from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.hopper.gemm import gemm_for
from headrace.ops.cuda.hopper.gemm_config import UNGATED, GemmProblem, find_problem
from headrace.ops.cuda.lora import add_lora
from headrace.ops.cuda.moe.grouped_gemm import combine_kernel, expert_gemv_kernel, expert_matmul_kernel
from headrace.ops.cuda.moe.topk import route_kernel, sort_pairs_kernel
from headrace.ops.cuda.tiles import Tile, read_tiles
from headrace.ops.moe_types import Gating, Routes, Routing
from headrace.ops.sizes import ceil_div
from headrace.ops.types import Batch, Experts, LoRAWeights, Matrix

BLOCK = 1024
# By the pairs that an expert gets on average. Most of them should fit one tile, and reading is the cost until the last.
DEFAULT_TILES = (
    (8, Tile(16, 64, 256, 4, 3)),
    (16, Tile(32, 64, 256, 4, 3)),
    (48, Tile(64, 128, 128, 4, 3)),
    (96, Tile(128, 128, 128, 8, 3)),
)
COMPUTE_BOUND_TILE = Tile(128, 256, 128, 8, 4)
DEQUANT_TILE = Tile(256, 128, 128, 8, 4)


class GroupedGemm(NamedTuple):
    """One of a MoE layer's two GEMMs, gate_up and down. The first has `gating`."""

    output: Tensor
    x: Tensor
    stack: Matrix
    bias: Tensor | None
    gating: Gating | None
    lora: LoRAWeights | None

    @staticmethod
    def both(x: Tensor, routes: Routes, experts: Experts) -> "tuple[GroupedGemm, GroupedGemm]":
        gated, outputs = (x.new_empty(routes.ids.numel(), width) for width in (experts.down.inputs, x.shape[1]))
        gating = experts.gating._replace(activation=int(experts.gating.activation))  # type: ignore[arg-type]
        return (
            GroupedGemm(gated, x, experts.gate_up, experts.gate_up_bias, gating, experts.gate_up_lora),
            GroupedGemm(outputs, gated, experts.down, experts.down_bias, None, experts.down_lora),
        )

    def name(self, routes: Routes) -> str:
        """Its key in a tuning table. The two 16-bit formats are equally fast."""
        stack, scheme = self.stack, self.stack.scheme
        quant = f"{scheme.code.name.lower()}/{scheme.group} by " if scheme else ""
        shape = f"{routes.ids.shape[1]} of {stack.stacked}x{stack.outputs}x{stack.inputs}"
        return f"{shape} {'gated' if self.gating else 'down'} {quant}{8 * self.x.itemsize} bits"


class SortedPairs(NamedTuple):
    """Token-expert pairs, sorted by expert."""

    order: Tensor
    starts: Tensor


def default_tile(pairs: int, stack: Matrix) -> Tile:
    fitting = (tile for most, tile in DEFAULT_TILES if pairs <= most * stack.stacked)
    return next(fitting, DEQUANT_TILE if stack.scheme else COMPUTE_BOUND_TILE)


class FusedMoE:
    def __init__(self, gpu: Gpu, batch_invariant: bool) -> None:
        self._gpu = gpu
        self._batch_invariant = batch_invariant
        self._tiles = read_tiles(gpu)

    def route(self, logits: Tensor, routing: Routing, batch: Batch, ids: Tensor) -> Routes:
        (tokens, experts), rule = logits.shape, routing.rule
        width = rule.top_k + rule.shared
        routes = Routes(ids, logits.new_empty(tokens, width))
        route_kernel[(tokens,)](
            *routes, logits, routing.correction_bias, routing.table, None if routing.table is None else batch.token_ids,
            batch.starts, len(batch.starts) - 1, experts, rule._replace(scoring=int(rule.scoring)),  # type: ignore[arg-type]
            *map(next_power_of_two, (rule.groups, experts // rule.groups, width)), num_warps=1, **self._gpu.pdl,
        )  # fmt: skip
        return routes

    def experts(self, x: Tensor, routes: Routes, experts: Experts, residual: Tensor) -> None:
        (tokens, hidden), stacked = x.shape, experts.down.stacked
        gemms = GroupedGemm.both(x, routes, experts)
        if tokens == 1 and not self._batch_invariant:
            for gemm in gemms:
                self._gemv(routes, gemm)
        else:
            pairs, bucket = self.sort(routes.ids, stacked), tuning_tokens(x)
            for gemm in gemms:
                if problem := self._wgmma_problem(routes, gemm):
                    gemm_for(self._gpu, problem).grouped(gemm.output, gemm.x, gemm.stack, gemm.bias, *pairs)
                    continue
                tuned = self._tiles.get(gemm.name(routes), {}).get(bucket)
                tile = tuned or default_tile(bucket * routes.ids.shape[1], gemm.stack)
                self.grouped_gemm(routes, pairs, tile, gemm)
        combine_kernel[(tokens, ceil_div(hidden, BLOCK))](
            residual, gemms[1].output, x, *routes, stacked, routes.ids.shape[1], hidden,
            experts.gating.weighs_inputs, BLOCK, **self._gpu.pdl,
        )  # fmt: skip

    def _wgmma_problem(self, routes: Routes, gemm: GroupedGemm) -> GemmProblem | None:
        """With 16-bit weights, the Triton kernel is as fast."""
        _, x, stack, _, gating, lora = gemm
        if self._batch_invariant or not self._gpu.wgmma or lora or not stack.scheme:
            return None
        return find_problem(stack, x.dtype, gating is not None, gating or UNGATED, top_k=routes.ids.shape[1])

    def _lora_delta(self, gemm: GroupedGemm) -> Tensor | None:
        """What LoRA adds to each pair's output. It comes first, since the gating is fused."""
        if gemm.lora is None:
            return None
        delta = gemm.x.new_zeros(len(gemm.output), gemm.stack.outputs)
        return add_lora(self._gpu, self._batch_invariant, delta, gemm.x, gemm.lora, Epilogue())

    def _gemv(self, routes: Routes, gemm: GroupedGemm) -> None:
        output, x, stack, bias, gating, _ = gemm
        config = choose_gemv_config(x, stack)
        expert_gemv_kernel[(ceil_div(stack.outputs, config.block_n), len(output))](
            output, x, *arguments_of(stack), bias, self._lora_delta(gemm), routes.weights, routes.ids,
            stack.stacked, stack.outputs, stack.inputs, gating, config,
            num_warps=config.warps, **self._gpu.pdl,
        )  # fmt: skip

    def sort(self, ids: Tensor, experts: int) -> SortedPairs:
        count = ids.numel()
        pairs = SortedPairs(ids.new_empty(count), ids.new_empty(experts + 1))
        block, warps = (BLOCK, 4) if tuning_tokens(ids) <= 256 else (8 * BLOCK, 32)
        sort_pairs_kernel[(experts + 1,)](*pairs, ids, count, block, num_warps=warps, **self._gpu.pdl)
        return pairs

    def grouped_gemm(self, routes: Routes, pairs: SortedPairs, tile: Tile, gemm: GroupedGemm) -> None:
        (order, starts), (output, x, stack, bias, gating, _), tile = pairs, gemm, tile.within(self._gpu)
        # Each expert adds at most one partly filled tile.
        tiles = len(order) // tile.block_m + min(len(order), stack.stacked)
        expert_matmul_kernel[(tiles * ceil_div(stack.outputs, tile.block_n),)](
            output, x, *arguments_of(stack), bias, self._lora_delta(gemm), routes.weights, order, starts,
            stack.stacked, stack.outputs, stack.inputs, gating, routes.ids.shape[1],
            tile.block_m, tile.block_n, tile.block_k_bytes // x.itemsize,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.pdl,
        )  # fmt: skip
