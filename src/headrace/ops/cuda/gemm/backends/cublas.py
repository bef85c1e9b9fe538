"""cuBLAS, through torch, for a large batch."""

from torch import Tensor
from torch.nn import functional

from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.norm_activation import activate_outputs

SMALL_MATRIX = 1 << 23  # elements; its GEMM is so short that launching it is much of the time


def supports(call: GemmCall) -> bool:
    """In a small batch the Triton GEMM wins, since it launches with PDL."""
    is_small = call.matrix.outputs * call.matrix.inputs <= SMALL_MATRIX
    return call.suits_plain_gemm and call.bucket > (256 if is_small else 128)


def run(call: GemmCall) -> Tensor:
    x, weights, bias, residual = call.normed_x(), call.plain_weights(), call.bias, call.residual
    if residual is not None:
        return (residual if bias is None else residual.add_(bias)).addmm_(x, weights.T)
    output, (activation, gated, _) = functional.linear(x, weights, bias), call.epilogue
    return activate_outputs(call.gpu, output, activation, gated) if activation or gated else output
