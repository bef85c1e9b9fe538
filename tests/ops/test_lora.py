import pytest
import torch

from headrace.ops import Activation, Experts, Gating, LoRAWeights, Routes
from tests.ops.conftest import Twins, make_matrix, make_ops

ENDINGS = {"plain": (Activation.NONE, False), "activated": (Activation.GELU, False), "gated": (Activation.SILU, True)}


def random_factors(twins, count, inputs, rank, outputs):
    return twins.random(count, rank, inputs, scale=inputs**-0.5), twins.random(count, outputs, rank, scale=rank**-0.5)


def make_correction(ops, factors, ids):
    stacks = [make_matrix(ops, *half) for half in factors]
    return LoRAWeights(*stacks, ops.map_loras(ids.to(ops.device, torch.int32), len(factors[0])))


def corrected(twins, x, weights, factors, ids, ending):
    ops = twins.ops
    matrix, x = make_matrix(ops, weights), twins.put(x)
    correction = make_correction(ops, factors, ids[:, None])
    return ops.add_lora(ops.linear(x, matrix), x, correction, *ending)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("tokens", "inputs", "rank", "outputs"), [(1, 72, 16, 50), (9, 1100, 48, 300), (150, 40, 64, 38)]
)
def test_each_row_gains_the_product_of_its_own_factors(twins, ending, tokens, inputs, rank, outputs):
    x, weights = twins.random(tokens, inputs), twins.random(outputs, inputs, scale=inputs**-0.5)
    down, up = factors = random_factors(twins, 4, inputs, rank, outputs)
    ids = torch.tensor([4, 0, 1, 1, 1, 2, 0] * tokens)[:tokens]  # none has the third
    activation, gated = ENDINGS[ending]
    gains = torch.einsum("tor,tri,ti->to", up[ids - 1], down[ids - 1], x) * (ids > 0)[:, None]
    sums = x @ weights.T + gains
    expected = activation.apply(sums[:, : outputs // 2]) * sums[:, outputs // 2 :] if gated else activation.apply(sums)
    twins.assert_close(corrected(twins, x, weights, factors, ids, ENDINGS[ending]), expected)


@pytest.mark.parametrize(("ending", "rank", "tokens"), [("plain", 48, 5), ("gated", 80, 5), ("gated", 32, 1100)])
def test_triton_in_16_bits_takes_ranks_in_blocks_and_many_tokens_in_larger_tiles(triton_float16, ending, rank, tokens):
    test_each_row_gains_the_product_of_its_own_factors(triton_float16, ending, tokens, 72, rank, 50)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [200, 3000])
def test_corrections_of_a_real_models_size_are_right_on_a_gpu(tokens):
    twins = Twins(make_ops("cuda", torch.bfloat16), None)
    x, weights = twins.random(tokens, 4096), twins.random(9000, 4096, scale=1 / 64)
    down, up = factors = random_factors(twins, 8, 4096, 32, 9000)
    ids, sums = torch.randint(9, (tokens,)), (x.cuda() @ weights.cuda().T).cpu()
    for each in range(1, 9):
        sums[ids == each] += x[ids == each] @ down[each - 1].T @ up[each - 1].T
    expected = Activation.SILU.apply(sums[:, :4500]) * sums[:, 4500:]
    twins.assert_close(corrected(twins, x, weights, factors, ids, ENDINGS["gated"]), expected)


def test_a_rows_correction_has_the_same_bits_in_any_batch(twins):
    twins.need_invariance()
    x, weights, ids = (
        twins.random(1100, 700),
        twins.random(90, 700, scale=0.04),
        torch.randint(4, (1100,)).sort().values,
    )
    factors = random_factors(twins, 3, 700, 32, 90)
    whole = corrected(twins, x, weights, factors, ids, ENDINGS["gated"])
    for rows in ([1099], [700, 3, 1000, 400, 401]):
        assert torch.equal(corrected(twins, x[rows], weights, factors, ids[rows], ENDINGS["gated"]), whole[rows])


@pytest.mark.parametrize("tokens", [1, 7])
def test_corrected_experts_equal_experts_with_the_corrections_merged_in(twins, tokens):
    count, hidden, inner, gating = 3, 40, 20, Gating(1.702, 1.5, 1.0)
    x, shares = twins.random(tokens, hidden), torch.rand(tokens, 2)
    stacks = twins.random(count, 2 * inner, hidden, scale=0.2), twins.random(count, hidden, inner, scale=0.2)
    factors = [random_factors(twins, 2 * count, stack.shape[2], 16, stack.shape[1]) for stack in stacks]
    experts, adapters = torch.rand(tokens, count).argsort()[:, :2].int(), (torch.arange(tokens)[:, None] + 2) % 3
    ids = torch.where(adapters > 0, (adapters - 1) * count + experts + 1, 0)

    merged = [
        make_matrix(twins.reference, *stack, *(stack.repeat(2, 1, 1) + up @ down))
        for stack, (down, up) in zip(stacks, factors, strict=True)
    ]
    expected = x.clone()
    twins.reference.experts(x, Routes(adapters * count + experts, shares), Experts(*merged, gating=gating), expected)

    ops, actual = twins.ops, twins.put(x)
    corrections = [make_correction(ops, each, ids) for each in factors]
    own = Experts(*(make_matrix(ops, *stack) for stack in stacks), None, None, gating, *corrections)
    ops.experts(twins.put(x), Routes(experts.to(ops.device), shares.to(ops.device)), own, actual)
    twins.assert_close(actual, expected)
