"""Reference Gated DeltaNet, one token at a time."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from headrace.contract.kv_cache import NULL_PAGE
from headrace.ops.gated_delta import LENGTH_EPS, DeltaRule
from headrace.ops.reference.attention import read, write
from headrace.ops.types import Batch, PagedCache


def gated_delta_rule(inputs: Tensor, gates: Tensor, rule: DeltaRule, cache: PagedCache, batch: Batch) -> Tensor:
    output = inputs.new_zeros(len(inputs), len(rule.bias) * rule.value_size)
    for first, end in pairwise(batch.starts.tolist()):
        if first < end:
            slot, start = int(batch.slots[first]), int(batch.positions[first])
            output[first:end] = _run_row(inputs[first:end], gates[first:end], rule, cache, slot, start)
    write(cache.values, cache, batch.slots, batch.positions, inputs)
    write(cache.keys, cache, batch.slots, batch.positions, gates)
    return output


def _run_row(inputs: Tensor, gates: Tensor, rule: DeltaRule, cache: PagedCache, slot: int, start: int) -> Tensor:
    assert cache.states is not None
    page_size, pages, lead = cache.page_size, cache.table[slot].tolist(), len(rule.conv_weight) - 1
    boundary = start - start % page_size
    past = torch.arange(boundary - lead, start, device=inputs.device)
    earlier = read(cache.values, cache, slot, past.clamp(min=0)).masked_fill(past[:, None, None] < 0, 0)
    queries, keys, values = _convolve(torch.cat([earlier, inputs.float()]), rule)
    gates = torch.cat([read(cache.keys, cache, slot, past[lead:]), gates.float()])
    betas, steps = (each.flatten(1) for each in gates.chunk(2, dim=2))
    betas, decays = betas.sigmoid(), (-rule.log_rates.exp() * functional.softplus(steps + rule.bias)).exp()

    states = cache.states.unflatten(1, (-1, rule.key_size, rule.value_size))
    state = states[pages[boundary // page_size - 1]] if boundary else torch.zeros_like(states[0])
    output = torch.empty_like(values)
    for token, key in enumerate(keys[..., None]):
        state = state * decays[token, :, None, None]
        change = betas[token, :, None] * (values[token] - (state * key).sum(1))
        state = state + key * change[:, None]
        output[token] = (state * queries[token, :, :, None]).sum(1)
        index, offset = divmod(boundary + token, page_size)
        if offset == page_size - 1 and pages[index] != NULL_PAGE:
            states[pages[index]] = state
    return output[start - boundary :].flatten(1) / math.sqrt(rule.key_size)


def _convolve(inputs: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [tokens, value heads, size], for the tokens with a full convolution window."""
    mixed = functional.silu((inputs.unfold(0, len(rule.conv_weight), 1) * rule.conv_weight.movedim(0, 2)).sum(3))
    *directions, values = mixed.tensor_split([rule.key_size, 2 * rule.key_size], dim=2)
    group = values.shape[2] // rule.value_size
    queries, keys = (
        (each * torch.rsqrt(each.square().sum(2, keepdim=True) + LENGTH_EPS)).repeat_interleave(group, dim=1)
        for each in directions
    )
    return queries, keys, values.reshape(len(values), -1, rule.value_size)
