"""The CUDA C++ grouped GEMM for sm_90, for quantised experts. With 16-bit weights, the Triton kernel is as fast."""

from headrace.ops.cuda.hopper.gemm import Gemm, gemm_for
from headrace.ops.cuda.hopper.gemm_config import UNGATED, GemmConfig, GemmProblem, find_problem
from headrace.ops.cuda.moe.call import GroupedGemmCall
from headrace.ops.cuda.tuning_table import Key


def supports(call: GroupedGemmCall) -> bool:
    if call.batch_invariant or not call.gpu.wgmma or call.lora or not call.stack.scheme:
        return False
    return _problem(call) is not None


def run(call: GroupedGemmCall, config: GemmConfig | None = None) -> None:
    _gemm(call).grouped(call.output, call.x, call.stack, call.bias, *call.pairs.order_and_starts, config)


def key(call: GroupedGemmCall) -> Key:
    return _gemm(call).key(len(call.routes.ids))


def candidates(call: GroupedGemmCall) -> list[GemmConfig]:
    return _gemm(call).load_candidates(len(call.routes.ids))


def _gemm(call: GroupedGemmCall) -> Gemm:
    return gemm_for(call.gpu, _problem(call))


def _problem(call: GroupedGemmCall) -> GemmProblem | None:
    gated, top_k = call.gating is not None, call.routes.ids.shape[1]
    return find_problem(call.stack, call.x.dtype, gated, call.gating or UNGATED, top_k=top_k)
