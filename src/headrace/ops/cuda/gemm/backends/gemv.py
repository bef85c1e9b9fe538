"""The Triton GEMV, for one token. It fuses an RMS norm, and reads weights of any scheme."""

from torch import Tensor

from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.gemm.dequant import arguments_of
from headrace.ops.cuda.gemm.gemv import choose_gemv_config
from headrace.ops.cuda.gemm.matmul import gemv_kernel
from headrace.ops.sizes import ceil_div


def supports(call: GemmCall) -> bool:
    return len(call.x) == 1 and not call.batch_invariant


def run(call: GemmCall) -> Tensor:
    x, matrix, norm = call.x, call.matrix, call.norm
    if norm and (norm.centers or norm.bias is not None):
        x, norm = call.normed_x(), None
    output, config = call.output(), choose_gemv_config(x, matrix)
    gemv_kernel[(ceil_div(matrix.outputs, config.block_n),)](
        output, x, *arguments_of(matrix), call.bias, *(norm or (None, 0.0))[:2], matrix.outputs, matrix.inputs,
        call.epilogue, config, num_warps=config.warps, **call.gpu.pdl,
    )  # fmt: skip
    return output
