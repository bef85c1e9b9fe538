"""The CUDA C++ GEMM for sm_90: W8A8, quantised weights, and 16-bit weights in a small batch."""

from torch import Tensor

from headrace.ops.activation import Activation
from headrace.ops.cuda.gemm.call import GemmCall
from headrace.ops.cuda.hopper.gemm import Gemm, gemm_for
from headrace.ops.cuda.hopper.gemm_config import MOST_PLAIN_TOKENS, GemmConfig, GemmProblem, find_problem
from headrace.ops.cuda.tuning_table import Key
from headrace.ops.moe_types import Gating

MOST_DEQUANTIZING_TOKENS = 4096  # with more, it pays to dequantise the matrix once, and not in each tile


def supports(call: GemmCall) -> bool:
    if call.batch_invariant or call.output_dtype or not call.gpu.wgmma:
        return False
    if call.matrix.scheme is None and len(call.x) > MOST_PLAIN_TOKENS:
        return False
    problem = _problem(call)
    return problem is not None and not (problem.dequantizes and len(call.x) > MOST_DEQUANTIZING_TOKENS)


def run(call: GemmCall, config: GemmConfig | None = None) -> Tensor:
    gemm, output = _gemm(call), call.output()
    x, norm = (call.normed_x(), None) if gemm.problem.x_dtype == call.x.dtype else (call.x, call.norm)
    gemm.dense(output, x, call.matrix, call.bias, norm, config)
    return output


def key(call: GemmCall) -> Key:
    return _gemm(call).key(len(call.x))


def candidates(call: GemmCall) -> list[GemmConfig]:
    return _gemm(call).load_candidates(len(call.x))


def _gemm(call: GemmCall) -> Gemm:
    return gemm_for(call.gpu, _problem(call))


def _problem(call: GemmCall) -> GemmProblem | None:
    activation, gated, adds = call.epilogue
    return find_problem(call.matrix, call.x.dtype, gated, Gating(activation=Activation(activation)), adds)
