"""Gated DeltaNet and the output gate against the reference, which the model's test checks against transformers."""

from typing import NamedTuple

import pytest
import torch

from headrace.contract.kv_cache import NULL_PAGE
from headrace.contract.kv_cache_spec import StateSpec
from headrace.ops import Norm
from headrace.ops.custom.gated_delta import DeltaRule, GatedDeltaOps
from tests.ops.conftest import interpret_only, not_interpreted
from tests.ops.test_compressed_kv import batch_of

SLOTS, LONGEST = 2, 96
# Each row is a slot, a start and a count. A start before the last end takes drafts back.
WHOLE = [[(0, 0, 90)], [(1, 0, 70)]]
CUT = [[(0, 0, 53), (1, 0, 1)], [(1, 1, 15), (0, 53, 30)], [(0, 55, 1), (1, 16, 1)], [(1, 17, 53), (0, 56, 34)]]


class Case(NamedTuple):
    key_heads: int
    group: int
    key_size: int
    value_size: int
    conv_width: int
    page_size: int
    repeats: bool = False  # one token over and over, written at full strength and never forgotten


CASES = [Case(2, 2, 20, 12, 4, 16), Case(1, 3, 10, 70, 2, 32), Case(1, 1, 24, 24, 3, 16, repeats=True)]
REAL = Case(1, 2, 128, 128, 4, 16)


def run_steps(ops, put, case, steps):
    """[slots, tokens, width], over a cache that starts out full of NaN. Tokens that will be taken back are wrong."""
    torch.manual_seed(1)
    heads, width = case.key_heads * case.group, 2 * case.key_size + case.group * case.value_size
    tokens = torch.randn(SLOTS, 1 if case.repeats else LONGEST, case.key_heads, width + 2 * case.group)
    tokens[..., width : width + case.group] += 9 * case.repeats
    tokens = tokens.bfloat16().float().expand(-1, LONGEST, -1, -1)
    conv_weight = put(torch.randn(case.conv_width, case.key_heads, width).bfloat16().float())
    log_rates, bias = torch.linspace(-5, 2, heads, device=ops.device), torch.randn(heads).to(ops.device)
    rule = DeltaRule(conv_weight, log_rates, bias, case.key_size, case.value_size)

    table = 1 + torch.randperm(SLOTS * LONGEST // case.page_size, dtype=torch.int32).view(SLOTS, -1)
    table[0, : 48 // case.page_size - 1] = NULL_PAGE
    state = heads * case.key_size * case.value_size
    spec = StateSpec(case.key_heads, width, 2 * case.group, state // case.key_heads)
    cache = ops.new_cache(spec.layout, 1 + table.numel(), case.page_size, put(table))
    for pool in (cache.keys, cache.values, cache.states):
        pool.fill_(torch.nan)

    outputs = torch.zeros(SLOTS, LONGEST, heads * case.value_size)
    for number, rows in enumerate(steps):
        resumed = {slot: start for later in steps[:number:-1] for slot, start, _ in later}
        pieces = [tokens[slot, start : start + count].clone() for slot, start, count in rows]
        for piece, (slot, start, _) in zip(pieces, rows, strict=True):
            piece[resumed.get(slot, LONGEST) - start :].neg_()
        batch = batch_of([(slot, count) for slot, _, count in rows], {slot: start for slot, start, _ in rows}, put)
        batch = batch._replace(starts=torch.cat([batch.starts, batch.starts[-1:]]))  # a row of padding
        output = ops.custom(GatedDeltaOps).gated_delta_rule(
            *put(torch.cat(pieces)).tensor_split([width], dim=2), rule, cache, batch
        )
        for piece, (slot, start, count) in zip(output.split([len(each) for each in pieces]), rows, strict=True):
            outputs[slot, start : start + count] = piece
    assert cache.states[NULL_PAGE].isnan().all()
    return outputs[:, :70]


@interpret_only("case", CASES[0])
@pytest.mark.parametrize("case", [*CASES, REAL], ids=lambda case: "-".join(map(str, case)))
def test_the_delta_rule_equals_the_reference_through_cuts_rewinds_and_missing_pages(kernels, case):
    expected = run_steps(kernels.reference, torch.clone, case, WHOLE)
    kernels.assert_close(run_steps(kernels.ops, kernels.put, case, CUT), expected)


@not_interpreted
@pytest.mark.parametrize("case", [*CASES[:2], REAL], ids=lambda case: "-".join(map(str, case)))
@pytest.mark.usefixtures("batch_invariant")
def test_the_delta_rule_gives_the_same_bits_wherever_rows_are_cut(kernels, case):
    assert torch.equal(*(run_steps(kernels.ops, kernels.put, case, steps) for steps in (WHOLE, CUT)))


@pytest.mark.parametrize(("parts", "heads", "size", "normed"), [(3, 1, 20, False), (11, 3, 70, True)])
def test_gated_heads_equal_the_reference(kernels, parts, heads, size, normed):
    x, gates, weight = (
        kernels.random(5, parts * heads * size),
        kernels.random(5, 2 * parts, heads * size),
        kernels.random(size),
    )

    def run(ops, put):
        gated = put(x)
        ops.gate(gated, put(gates)[:, 1::2], Norm(put(weight), 0.1) if normed else None, swish=normed)
        return gated

    kernels.assert_close(run(kernels.ops, kernels.put), run(kernels.reference, torch.clone))
