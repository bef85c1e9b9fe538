"""The persistent Triton GEMM for a large gated MLP. It is as fast as cuBLAS, and saves the gate's pass."""

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.gemm.matmul import gated_kernel
from headrace.ops.cuda.gemm.tile import Tile

TILE = Tile(128, 256, 128, 8, 3)


def supports(call: GemmCall) -> bool:
    """It needs 16-bit rows that TMA can copy, and tiles for all SMs."""
    matrix = call.matrix
    if not (call.epilogue.gated and call.gpu.tma and call.suits_plain_gemm):
        return False
    tiles = call.bucket // TILE.block_m * (matrix.outputs // TILE.block_n)
    aligned = call.x.itemsize == 2 and matrix.inputs % 8 == matrix.outputs % 16 == 0
    return aligned and call.bucket > TILE.block_m and tiles >= 1.4 * call.gpu.num_sms


def run(call: GemmCall) -> Tensor:
    x, weights, output = call.normed_x(), call.plain_weights(), call.output()
    (tokens, width), block_k = output.shape, TILE.block_k_bytes // x.itemsize
    gated_kernel[(call.gpu.num_sms,)](
        TensorDescriptor.from_tensor(output, [TILE.block_m, TILE.block_n // 2]),
        TensorDescriptor.from_tensor(x, [TILE.block_m, block_k]),
        TensorDescriptor.from_tensor(weights.view(2, width, -1), [2, TILE.block_n // 2, block_k]),
        call.bias, tokens, width, call.matrix.inputs, call.epilogue.activation,
        num_warps=TILE.warps, num_stages=4 if call.bucket <= 256 else TILE.stages, **call.gpu.pdl,
    )  # fmt: skip
    return output
