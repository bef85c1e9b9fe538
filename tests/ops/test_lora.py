"""The LoRA kernels, for linear layers and MoE."""

import pytest
import torch

from headrace.ops import Activation, Experts, Gating, LoRAWeights, Routes
from tests.ops.conftest import KernelPair, make_matrix, make_ops, not_interpreted
from tests.support.rotation import slow_when

EPILOGUES = {"plain": (Activation.NONE, False), "activated": (Activation.GELU, False), "gated": (Activation.SILU, True)}


def random_lora(kernels, count, inputs, rank, outputs):
    return kernels.random(count, rank, inputs, scale=inputs**-0.5), kernels.random(
        count, outputs, rank, scale=rank**-0.5
    )


def make_lora(ops, a_and_b, ids):
    stacks = [make_matrix(ops, *half) for half in a_and_b]
    return LoRAWeights(*stacks, ops.map_loras(ids.to(ops.device, torch.int32), len(a_and_b[0])))


def linear_with_lora(kernels, x, weights, a_and_b, ids, epilogue):
    ops = kernels.ops
    matrix, x = make_matrix(ops, weights), kernels.put(x)
    lora = make_lora(ops, a_and_b, ids[:, None])
    return ops.add_lora(ops.linear(x, matrix), x, lora, *epilogue)


@slow_when(lambda kernels, tokens, epilogue: "interpreted" in kernels and tokens == 9 and epilogue != "gated")
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(
    ("tokens", "inputs", "rank", "outputs"), [(1, 72, 16, 50), (9, 1100, 48, 300), (150, 40, 64, 38)]
)
def test_each_row_gains_the_delta_of_its_own_lora(kernels, epilogue, tokens, inputs, rank, outputs):
    x, weights = kernels.random(tokens, inputs), kernels.random(outputs, inputs, scale=inputs**-0.5)
    down, up = a_and_b = random_lora(kernels, 4, inputs, rank, outputs)
    ids = torch.tensor([4, 0, 1, 1, 1, 2, 0] * tokens)[:tokens]  # none has the third
    activation, gated = EPILOGUES[epilogue]
    delta = torch.einsum("tor,tri,ti->to", up[ids - 1], down[ids - 1], x) * (ids > 0)[:, None]
    sums = x @ weights.T + delta
    expected = activation.apply(sums[:, : outputs // 2]) * sums[:, outputs // 2 :] if gated else activation.apply(sums)
    kernels.assert_close(linear_with_lora(kernels, x, weights, a_and_b, ids, EPILOGUES[epilogue]), expected)


@pytest.mark.parametrize(("epilogue", "rank", "tokens"), [("plain", 48, 5), ("gated", 80, 5), ("gated", 32, 1100)])
def test_triton_in_16_bits_takes_ranks_in_blocks_and_many_tokens_in_larger_tiles(
    triton_float16, epilogue, rank, tokens
):
    test_each_row_gains_the_delta_of_its_own_lora(triton_float16, epilogue, tokens, 72, rank, 50)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [200, 3000])
def test_lora_of_a_real_models_size_is_right_on_a_gpu(tokens):
    kernels = KernelPair(make_ops("cuda", torch.bfloat16), None)
    x, weights = kernels.random(tokens, 4096), kernels.random(9000, 4096, scale=1 / 64)
    down, up = a_and_b = random_lora(kernels, 8, 4096, 32, 9000)
    ids, sums = torch.randint(9, (tokens,)), (x.cuda() @ weights.cuda().T).cpu()
    for each in range(1, 9):
        sums[ids == each] += x[ids == each] @ down[each - 1].T @ up[each - 1].T
    expected = Activation.SILU.apply(sums[:, :4500]) * sums[:, 4500:]
    kernels.assert_close(linear_with_lora(kernels, x, weights, a_and_b, ids, EPILOGUES["gated"]), expected)


@not_interpreted
@pytest.mark.usefixtures("batch_invariant")
def test_a_rows_lora_delta_has_the_same_bits_in_any_batch(kernels):
    x, weights, ids = (
        kernels.random(1100, 700),
        kernels.random(90, 700, scale=0.04),
        torch.randint(4, (1100,)).sort().values,
    )
    a_and_b = random_lora(kernels, 3, 700, 32, 90)
    whole = linear_with_lora(kernels, x, weights, a_and_b, ids, EPILOGUES["gated"])
    for rows in ([1099], [700, 3, 1000, 400, 401]):
        assert torch.equal(
            linear_with_lora(kernels, x[rows], weights, a_and_b, ids[rows], EPILOGUES["gated"]), whole[rows]
        )


@pytest.mark.parametrize("tokens", [1, 7])
def test_experts_with_lora_equal_experts_with_it_merged_in(kernels, tokens):
    count, hidden, inner, gating = 3, 40, 20, Gating(1.702, 1.5, 1.0)
    x, topk_weights = kernels.random(tokens, hidden), torch.rand(tokens, 2)
    stacks = kernels.random(count, 2 * inner, hidden, scale=0.2), kernels.random(count, hidden, inner, scale=0.2)
    a_and_b = [random_lora(kernels, 2 * count, stack.shape[2], 16, stack.shape[1]) for stack in stacks]
    experts, adapters = torch.rand(tokens, count).argsort()[:, :2].int(), (torch.arange(tokens)[:, None] + 2) % 3
    ids = torch.where(adapters > 0, (adapters - 1) * count + experts + 1, 0)

    merged = [
        make_matrix(kernels.reference, *stack, *(stack.repeat(2, 1, 1) + up @ down))
        for stack, (down, up) in zip(stacks, a_and_b, strict=True)
    ]
    expected = x.clone()
    kernels.reference.experts(
        x, Routes(adapters * count + experts, topk_weights), Experts(*merged, gating=gating), expected
    )

    ops, actual = kernels.ops, kernels.put(x)
    loras = [make_lora(ops, each, ids) for each in a_and_b]
    own = Experts(*(make_matrix(ops, *stack) for stack in stacks), None, None, gating, *loras)
    ops.experts(kernels.put(x), Routes(experts.to(ops.device), topk_weights.to(ops.device)), own, actual)
    kernels.assert_close(actual, expected)
