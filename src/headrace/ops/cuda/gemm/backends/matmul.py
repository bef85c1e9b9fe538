"""The Triton GEMM, which takes every call and is batch-invariant."""

from functools import cache

from torch import Tensor

from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.gemm.dequant import arguments_of
from headrace.ops.cuda.gemm.matmul import matmul_kernel
from headrace.ops.cuda.gemm.tile import Tile
from headrace.ops.cuda.gpu import Gpu
from headrace.ops.cuda.tuning_table import Key, tuned
from headrace.ops.sizes import ceil_div

FEWEST_BUSY = 0.7  # of the SMs; a tile that makes fewer programs is too large

# From large to small. They come from sweeps on an H100.
TILES = (
    Tile(256, 128, 128, 8, 4),
    Tile(128, 128, 128, 8, 6),
    Tile(64, 128, 256, 4, 4),
    Tile(64, 64, 256, 4, 6),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 16, 512, 4, 4),
)
DEQUANT_TILES = (
    Tile(128, 64, 256, 4, 3),
    Tile(64, 64, 256, 4, 4),
    Tile(32, 64, 512, 4, 4),
    Tile(16, 64, 256, 4, 4),
    Tile(16, 32, 512, 4, 4),
)
MIXED_TILE = Tile(64, 16, 256, 4, 3)  # for any number of tokens, since BLOCK_K decides the order of the sums


def supports(call: GemmCall) -> bool:
    return True


def run(call: GemmCall, tile: Tile | None = None) -> Tensor:
    x, matrix, output = call.normed_x(), call.matrix, call.output()
    if call.is_mixed:
        tile = MIXED_TILE
    elif tile is None:
        tile = tuned(call.gpu, key(call), _default(call), Tile.is_valid).within(call.gpu)
    block_k = tile.block_k_bytes // x.itemsize
    matmul_kernel[(ceil_div(len(x), tile.block_m) * ceil_div(matrix.outputs, tile.block_n),)](
        output, x, *arguments_of(matrix), call.bias, len(x), matrix.outputs, matrix.inputs,
        matrix.inputs % block_k != 0, call.epilogue, tile.block_m, tile.block_n, block_k,
        num_warps=tile.warps, num_stages=tile.stages, **call.gpu.pdl,
    )  # fmt: skip
    return output


def key(call: GemmCall) -> Key:
    return Key("triton gemm", call.problem, call.bucket)


def candidates(call: GemmCall) -> list[Tile]:
    tiles = DEQUANT_TILES if call.matrix.scheme else TILES
    fitting = (tile for tile in tiles if tile.block_m <= max(call.bucket, tiles[-1].block_m))
    return [_default(call), *(tile.within(call.gpu) for tile in fitting)]


def _default(call: GemmCall) -> Tile:
    return choose_tile(call.gpu, call.bucket, call.matrix.outputs, call.matrix.scheme is not None)


@cache
def choose_tile(gpu: Gpu, m: int, n: int, quantized: bool) -> Tile:
    tiles = DEQUANT_TILES if quantized else TILES
    shortest = tiles[-1].block_m
    for tile in tiles:
        programs = ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n)
        if programs >= FEWEST_BUSY * gpu.num_sms and tile.block_m <= max(m, shortest):
            break
    if m <= shortest and not quantized:  # no weight is read twice, so all wait for memory
        tile = tile._replace(stages=8)
    return tile.within(gpu)
