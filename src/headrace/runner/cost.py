"""What a prompt's tokens cost on this device: the model's arithmetic, at the rate of one of its own products."""

from headrace.contract.cache import Cost
from headrace.models import Runnable
from headrace.ops import Ops, best_time

ATTENTION_EFFICIENCY = 0.55  # of a matrix product's rate


def estimate_cost(model: Runnable, ops: Ops, step_tokens: int) -> Cost:
    tokens = min(step_tokens, 64 if ops.device.type == "cpu" else 8192)
    product, multiplies = model.trial_product(tokens)
    seconds = best_time(product, ops.device, trials=3, repeats=3) / (tokens * multiplies)
    return Cost(seconds * model.token_multiplies, seconds * model.pair_multiplies / ATTENTION_EFFICIENCY)
