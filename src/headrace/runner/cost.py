"""What a prompt's tokens cost on this device: the model's arithmetic, at the rate of one of its own products."""

from msgspec.structs import replace
from torch import Tensor

from headrace.contract.kv_cache import CostModel
from headrace.models import Generative, Runnable
from headrace.ops import Ops, best_time
from headrace.speculative import DraftModel

ATTENTION_EFFICIENCY = 0.55  # of a matrix product's rate


def estimate_cost(model: Runnable, ops: Ops, step_tokens: int) -> CostModel:
    tokens = min(step_tokens, 64 if ops.device.type == "cpu" else 8192)
    product, multiplies = model.trial_gemm(tokens)
    seconds = best_time(product, ops.device, trials=3, repeats=3) / (tokens * multiplies)
    return CostModel(seconds * model.token_multiplies, seconds * model.pair_multiplies / ATTENTION_EFFICIENCY)


def add_draft_cost(cost: CostModel, model: Generative, draft_model: DraftModel | None, hidden: Tensor) -> CostModel:
    """Weights are read at the rate of the head for one token's `hidden`, since the head is too large for a cache."""
    head, layers = model.head_multiplies, model.token_multiplies
    seconds = best_time(lambda: model.logits(hidden), model.ops.device, trials=3, repeats=3)
    idle = sum((each.stacked - each.used) * each.outputs * each.inputs for each in model.layer_matrices)
    return replace(
        cost,
        sample=cost.token * (1 + head / layers),
        reading=seconds * model.weight_bytes / (head * model.ops.weight_dtype.itemsize),
        used_share=(layers + head) / (layers + head + idle),
        draft_share=draft_model.token_multiplies / (layers + head) if draft_model else 0.0,
    )
