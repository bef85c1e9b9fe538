"""Builds the `CostModel`: prefill time per token, from the model's MACs and the measured rate of one of its GEMMs."""

from msgspec.structs import replace
from torch import Tensor

from headrace.contract.kv_cache import CostModel
from headrace.models import Generative, Runnable
from headrace.ops import Ops, best_time
from headrace.speculative import DraftModel

ATTENTION_EFFICIENCY = 0.55  # relative to a GEMM's rate


def estimate_cost(model: Runnable, ops: Ops, step_tokens: int) -> CostModel:
    tokens = min(step_tokens, 64 if ops.device.type == "cpu" else 8192)
    gemm, macs = model.trial_gemm(tokens)
    seconds = best_time(gemm, ops.device, trials=3, repeats=3) / (tokens * macs)
    return CostModel(seconds * model.token_macs, seconds * model.pair_macs / ATTENTION_EFFICIENCY)


def add_draft_cost(cost: CostModel, model: Generative, draft_model: DraftModel | None, hidden: Tensor) -> CostModel:
    """Measures memory bandwidth with the LM head on one token's `hidden`, since the head fits in no hardware cache."""
    head, layers = model.head_macs, model.token_macs
    seconds = best_time(lambda: model.logits(hidden), model.ops.device, trials=3, repeats=3)
    idle = sum((each.stacked - each.used) * each.outputs * each.inputs for each in model.layer_matrices)
    return replace(
        cost,
        sample=cost.token * (1 + head / layers),
        reading=seconds * model.weight_bytes / (head * model.ops.weight_dtype.itemsize),
        used_share=(layers + head) / (layers + head + idle),
        draft_share=draft_model.token_macs / (layers + head) if draft_model else 0.0,
    )
