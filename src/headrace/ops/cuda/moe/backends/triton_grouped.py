"""The Triton grouped GEMM, which takes every call and is batch-invariant."""

from itertools import product

from headrace.ops.cuda.gemm.call import tuning_tokens
from headrace.ops.cuda.gemm.dequant import arguments_of
from headrace.ops.cuda.gemm.tile import Tile
from headrace.ops.cuda.gpu import next_power_of_two
from headrace.ops.cuda.moe.call import GroupedGemmCall
from headrace.ops.cuda.moe.grouped_gemm import expert_matmul_kernel
from headrace.ops.cuda.tuning_table import TRITON_MOE, Key, grouped_problem, tuned
from headrace.ops.sizes import ceil_div

# By the pairs that an expert gets on average. Most of them should fit one tile, and reading is the cost until the last.
DEFAULT_TILES = (
    (8, Tile(16, 64, 256, 4, 3)),
    (16, Tile(32, 64, 256, 4, 3)),
    (48, Tile(64, 128, 128, 4, 3)),
    (96, Tile(128, 128, 128, 8, 3)),
)
COMPUTE_BOUND_TILE = Tile(128, 256, 128, 8, 4)
DEQUANT_TILE = Tile(256, 128, 128, 8, 4)
# What the tuner tries: BLOCK_N, BLOCK_K in bytes, and stages.
N_K_STAGES = ((64, 256, 3), (64, 256, 5), (128, 128, 3), (128, 128, 4), (128, 256, 3), (256, 128, 4))


def supports(call: GroupedGemmCall) -> bool:
    return True


def run(call: GroupedGemmCall, tile: Tile | None = None) -> None:
    (order, starts), stack, routes = call.pairs.order_and_starts, call.stack, call.routes
    tile = tile or tuned(call.gpu, key(call), _default(call), Tile.is_valid).within(call.gpu)
    tiles = len(order) // tile.block_m + min(len(order), stack.stacked)  # each expert's last may be partial
    expert_matmul_kernel[(tiles * ceil_div(stack.outputs, tile.block_n),)](
        call.output, call.x, *arguments_of(stack), call.bias, call.lora_delta(), routes.weights, order, starts,
        stack.stacked, stack.outputs, stack.inputs, call.gating, routes.ids.shape[1],
        tile.block_m, tile.block_n, tile.block_k_bytes // call.x.itemsize,
        num_warps=tile.warps, num_stages=tile.stages, **call.gpu.pdl,
    )  # fmt: skip


def key(call: GroupedGemmCall) -> Key:
    stack, ids = call.stack, call.routes.ids
    shape = (ids.shape[1], stack.stacked, stack.outputs, stack.inputs)
    problem = grouped_problem(*shape, call.gating is not None, stack.scheme, call.x.itemsize)
    return Key(TRITON_MOE, problem, tuning_tokens(ids))


def candidates(call: GroupedGemmCall) -> list[Tile]:
    """The default, and BLOCK_M from an expert's average pairs to twice that, with sums that fit in registers."""
    average = next_power_of_two(max(1, len(call.output) // call.stack.stacked))
    block_ms = {min(max(rows, 16), 256 if call.stack.scheme else 128) for rows in (average, 2 * average)}
    tiles = [_default(call)]
    for block_m, (block_n, k_bytes, stages) in product(sorted(block_ms), N_K_STAGES):
        if block_m * block_n <= 128 * 256 and (block_n > 64 or block_m <= 64):
            warps = 8 if block_m * block_n > 8192 or block_n > 128 else 4
            tiles.append(Tile(block_m, block_n, k_bytes, warps, stages))
    return [tile.within(call.gpu) for tile in tiles]


def _default(call: GroupedGemmCall) -> Tile:
    pairs = tuning_tokens(call.routes.ids) * call.routes.ids.shape[1]
    fitting = (tile for most, tile in DEFAULT_TILES if pairs <= most * call.stack.stacked)
    return next(fitting, DEQUANT_TILE if call.stack.scheme else COMPUTE_BOUND_TILE)
