"""Gated DeltaNet's gated delta rule (Qwen3-Next), here one token at a time."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.contract.kv_cache import NULL_PAGE
from headrace.ops.interface import CustomOps
from headrace.ops.reference.attention import read, write
from headrace.ops.types import Batch, PagedCache

LENGTH_EPS = 1e-6  # the epsilon of the L2 norm of queries and keys, added under the root


class DeltaRule(NamedTuple):
    """Each value head has a state S of [key size, value size], and shares its queries and keys with a group of others.

    A token's inputs for a key head are a query, a key and the group's values. They pass through a causal convolution
    and a SiLU, and then the query q and the key k are scaled to length 1. Its gates are a b for each head of the group,
    and then an a for each. The token does this, and its output is Sᵀq / sqrt(key size):

        S *= exp(-exp(log_rates) * softplus(a + bias))
        S += sigmoid(b) * k (v - Sᵀk)ᵀ
    """

    conv_weight: Tensor  # [conv width, key heads, inputs]; the last row multiplies the current token
    log_rates: Tensor  # [value heads] float32: `A_log`
    bias: Tensor  # [value heads] float32: `dt_bias`
    key_size: int
    value_size: int


class GatedDeltaOps(CustomOps):
    def gated_delta_rule(
        self, inputs: Tensor, gates: Tensor, rule: DeltaRule, cache: PagedCache, batch: Batch
    ) -> Tensor:
        """`inputs` and `gates`, each [T, key heads, n] and maybe strided -> [T, value heads * value size].

        A row takes the state of the page before its first, and recomputes its first page's earlier tokens. It
        caches its gates as keys, its inputs as values, and the state at each page's end, unless the page is null. No
        row may read what another writes.
        """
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
