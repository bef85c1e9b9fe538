"""The Triton GEMV, for one token. It fuses an RMS norm, and reads weights of any scheme."""

from itertools import product

from torch import Tensor

from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.gemm.dequant import arguments_of
from headrace.ops.cuda.gemm.gemv import GemvConfig, choose_gemv_config
from headrace.ops.cuda.gemm.matmul import gemv_kernel
from headrace.ops.cuda.tuning_table import Key, tuned
from headrace.ops.sizes import ceil_div


def supports(call: GemmCall) -> bool:
    return len(call.x) == 1 and not call.batch_invariant


def run(call: GemmCall, config: GemvConfig | None = None) -> Tensor:
    x, matrix, norm = call.x, call.matrix, call.norm
    if norm and (norm.centers or norm.bias is not None):
        x, norm = call.normed_x(), None
    output = call.output()
    config = config or tuned(call.gpu, key(call), choose_gemv_config(x, matrix), lambda each: each in candidates(call))
    gemv_kernel[(ceil_div(matrix.outputs, config.block_n),)](
        output, x, *arguments_of(matrix), call.bias, *(norm or (None, 0.0))[:2], matrix.outputs, matrix.inputs,
        call.epilogue, config, num_warps=config.warps, **call.gpu.pdl,
    )  # fmt: skip
    return output


def key(call: GemmCall) -> Key:
    return Key("triton gemv", call.problem, 1)


def candidates(call: GemmCall) -> list[GemvConfig]:
    """The default, and its neighbours. A warp always reads the same share of a row."""
    default = choose_gemv_config(call.x, call.matrix)
    heights = (default.block_n, max(2, default.block_n // 2), 2 * default.block_n)
    warp_counts = (default.warps, max(1, default.warps // 2))
    return [
        default._replace(block_n=block_n, block_k=default.block_k * warps // default.warps, warps=warps)
        for block_n, warps in product(heights, warp_counts)
    ]
