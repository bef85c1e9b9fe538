import math

import numpy as np
import pytest
import torch

from headrace.ops import NO_TOKEN, SamplerTable

# temperature, top_k, top_p, min_p
FILTERS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.6, 5, 1, 0),
    (1.5, 0, 0.4, 0),
    (1, 0, 1, 0.2),
    (2, 40, 0.9, 0.05),
    (1, 1, 1, 0),
]


def draw(ops, logits, filters, seeds, positions):
    vocab = logits.shape[1]
    settings = [(1 / heat if heat else 0, top_k or vocab, top_p, min_p) for heat, top_k, top_p, min_p in filters]
    table = SamplerTable(torch.tensor(settings, dtype=torch.float32, device=ops.device), seeds.to(ops.device))
    slots = torch.arange(len(logits), device=ops.device) % len(filters)
    return ops.sample(logits.to(ops.device, ops.activation_dtype), slots, positions.to(ops.device), table).cpu()


@pytest.mark.parametrize("vocab", [7, 1001, 17000])
def test_the_sampler_draws_the_tokens_of_its_twin(twins, vocab):
    logits = twins.random(2 * len(FILTERS), vocab, scale=2)
    logits[::2, : vocab // 2] = -math.inf
    logits[1::2] = logits[1::2].round()  # many ties
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(FILTERS),))
    positions = torch.randint(0, 100_000, (len(logits),))
    expected = draw(twins.reference, logits, FILTERS, seeds, positions)
    assert draw(twins.ops, logits, FILTERS, seeds, positions).tolist() == expected.tolist()


@pytest.mark.parametrize("poison", [math.inf, -math.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_sampler_stays_inside_the_vocabulary_with_infinite_logits(twins, poison):
    logits = twins.random(2 * len(FILTERS), 1001)
    logits[::2] = poison
    logits[1::2, ::3] = poison
    tokens = draw(twins.ops, logits, FILTERS, torch.arange(len(FILTERS)), torch.arange(len(logits)))
    assert 0 <= tokens.min() <= tokens.max() < 1001


@pytest.mark.parametrize("place", [0, 16999, slice(None)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_with_a_nan_draws_no_token_and_leaves_the_others_alone(twins, place):
    logits, count = twins.random(2 * len(FILTERS), 17000), len(FILTERS)
    arguments = (FILTERS, torch.arange(count), torch.arange(len(logits)))
    expected = draw(twins.reference, logits, *arguments)[:count].tolist() + [NO_TOKEN] * count
    logits[count:, 5] = math.inf
    logits[count:, place] = math.nan
    for ops in (twins.ops, twins.reference):
        assert draw(ops, logits, *arguments).tolist() == expected


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize("chosen", FILTERS[1:-1], ids=str)
def test_draws_follow_the_filtered_distribution(twins, chosen, varying):
    """Pearson's chi-square, against probabilities worked out from the filters' definitions."""
    if twins.ops.name == "cuda" and twins.ops.device.type == "cpu":
        pytest.skip("too many draws for Triton's interpreter")
    temperature, top_k, top_p, min_p = chosen
    draws, logits = 20_000, (24 - torch.arange(48)) / 8  # exact in any dtype
    probabilities = (logits.double() / temperature).softmax(0)
    kept = [
        rank < (top_k or 48) and probabilities[:rank].sum() <= top_p and probability >= min_p * probabilities[0]
        for rank, probability in enumerate(probabilities)
    ]
    expected = draws * probabilities[kept] / probabilities[kept].sum()

    counting, constant = torch.arange(draws), torch.full((draws,), 7)
    seeds, positions = (counting, constant) if varying == "seed" else (constant, counting)
    observed = draw(twins.ops, logits.expand(draws, -1), [chosen] * draws, seeds, positions).bincount(minlength=48)
    assert observed[kept].sum() == draws
    statistic = ((observed[kept] - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2).double(), statistic / 2) > 1e-3


@pytest.mark.parametrize("vocab", [7, 4999])
def test_a_mask_forbids_exactly_its_zero_bits(twins, vocab):
    logits, rows = twins.random(4, vocab), torch.tensor([3, 1])
    allowed = torch.rand(2, -(-vocab // 32) * 32) < 0.5
    bits = torch.from_numpy(np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32))
    expected = logits.clone()
    expected[rows] = logits[rows].masked_fill(~allowed[:, :vocab], -math.inf)
    for ops, own in ((twins.ops, twins.put(logits)), (twins.reference, logits)):
        ops.mask(own, torch.tensor([-1, 1, -1, 0], dtype=torch.int32, device=ops.device), bits.to(ops.device))
        assert torch.equal(own.float().cpu(), expected)


@pytest.mark.parametrize("vocab", [7, 17001])
def test_log_softmax_equals_torchs_in_float64(twins, vocab):
    logits = twins.random(3, vocab, scale=4)
    logits[1, :-2] = -math.inf
    actual = twins.ops.log_softmax(twins.put(logits)).cpu()
    torch.testing.assert_close(actual, logits.double().log_softmax(-1).float(), rtol=0, atol=1e-5)
