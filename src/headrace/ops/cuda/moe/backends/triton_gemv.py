"""A Triton GEMV for each expert of one token, which needs no sorting."""

from headrace.ops.cuda.gemm.dequant import arguments_of
from headrace.ops.cuda.gemm.gemv import choose_gemv_config
from headrace.ops.cuda.moe.call import GroupedGemmCall
from headrace.ops.cuda.moe.grouped_gemm import expert_gemv_kernel
from headrace.ops.sizes import ceil_div


def supports(call: GroupedGemmCall) -> bool:
    return len(call.routes.ids) == 1 and not call.batch_invariant


def run(call: GroupedGemmCall) -> None:
    stack, routes, config = call.stack, call.routes, choose_gemv_config(call.x, call.stack)
    expert_gemv_kernel[(ceil_div(stack.outputs, config.block_n), len(call.output))](
        call.output, call.x, *arguments_of(stack), call.bias, call.lora_delta(), routes.weights, routes.ids,
        stack.stacked, stack.outputs, stack.inputs, call.gating, config, num_warps=config.warps, **call.gpu.pdl,
    )  # fmt: skip
