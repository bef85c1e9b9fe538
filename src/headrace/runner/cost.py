"""What a prompt's tokens cost on this device: the model's arithmetic, at the rate of one of its own products."""

import torch

from headrace.contract.cache import Cost
from headrace.models import Model
from headrace.ops import Ops, best_time

ATTENTION_EFFICIENCY = 0.55  # of a matrix product's rate


def estimate_cost(model: Model, ops: Ops, step_tokens: int) -> Cost:
    projection = model.attentions[0].qkv
    tokens = min(step_tokens, 64 if ops.device.type == "cpu" else 8192)
    x = torch.randn(tokens, projection.weight.inputs, dtype=ops.activation_dtype, device=ops.device)
    seconds = best_time(lambda: projection(x), ops.device, trials=3, repeats=3)
    seconds /= tokens * projection.weight.rows * projection.weight.inputs
    return Cost(seconds * model.token_multiplies, seconds * model.pair_multiplies / ATTENTION_EFFICIENCY)
