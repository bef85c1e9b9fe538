"""The sampler, grammar bitmask and log-softmax kernels."""

import math

import numpy as np
import pytest
import torch

from headrace.ops import NO_TOKEN, SamplerTable
from tests.ops.conftest import interpret_only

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


def sample(ops, logits, filters, seeds, positions):
    vocab = logits.shape[1]
    settings = [(1 / temp if temp else 0, top_k or vocab, top_p, min_p) for temp, top_k, top_p, min_p in filters]
    table = SamplerTable(torch.tensor(settings, dtype=torch.float32, device=ops.device), seeds.to(ops.device))
    slots = torch.arange(len(logits), device=ops.device) % len(filters)
    return ops.sample(logits.to(ops.device, ops.activation_dtype), slots, positions.to(ops.device), table).cpu()


@pytest.mark.parametrize("vocab", [7, 1001, 17000])
def test_the_sampler_gives_the_tokens_of_the_reference(kernels, vocab):
    logits = kernels.random(2 * len(FILTERS), vocab, scale=2)
    logits[::2, : vocab // 2] = -math.inf
    logits[1::2] = logits[1::2].round()  # many ties
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(FILTERS),))
    positions = torch.randint(0, 100_000, (len(logits),))
    expected = sample(kernels.reference, logits, FILTERS, seeds, positions)
    assert sample(kernels.ops, logits, FILTERS, seeds, positions).tolist() == expected.tolist()


@pytest.mark.parametrize("poison", [math.inf, -math.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_sampler_stays_inside_the_vocabulary_with_infinite_logits(kernels, poison):
    logits = kernels.random(2 * len(FILTERS), 1001)
    logits[::2] = poison
    logits[1::2, ::3] = poison
    tokens = sample(kernels.ops, logits, FILTERS, torch.arange(len(FILTERS)), torch.arange(len(logits)))
    assert 0 <= tokens.min() <= tokens.max() < 1001


@interpret_only("index", 16999)
@pytest.mark.parametrize("index", [0, 16999, slice(None)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_with_a_nan_samples_no_token_and_leaves_the_others_alone(kernels, index):
    logits, count = kernels.random(2 * len(FILTERS), 17000), len(FILTERS)
    arguments = (FILTERS, torch.arange(count), torch.arange(len(logits)))
    expected = sample(kernels.reference, logits, *arguments)[:count].tolist() + [NO_TOKEN] * count
    logits[count:, 5] = math.inf
    logits[count:, index] = math.nan
    for ops in (kernels.ops, kernels.reference):
        assert sample(ops, logits, *arguments).tolist() == expected


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize("chosen", FILTERS[1:-1], ids=str)
def test_samples_follow_the_filtered_distribution(kernels, chosen, varying):
    """Pearson's chi-square, against probabilities worked out from the filters' definitions."""
    if kernels.ops.name == "cuda" and kernels.ops.device.type == "cpu":
        pytest.skip("too many samples for Triton's interpreter")
    temperature, top_k, top_p, min_p = chosen
    samples, logits = 20_000, (24 - torch.arange(48)) / 8  # exact in any dtype
    probabilities = (logits.double() / temperature).softmax(0)
    kept = [
        rank < (top_k or 48) and probabilities[:rank].sum() <= top_p and probability >= min_p * probabilities[0]
        for rank, probability in enumerate(probabilities)
    ]
    expected = samples * probabilities[kept] / probabilities[kept].sum()

    counting, constant = torch.arange(samples), torch.full((samples,), 7)
    seeds, positions = (counting, constant) if varying == "seed" else (constant, counting)
    observed = sample(kernels.ops, logits.expand(samples, -1), [chosen] * samples, seeds, positions).bincount(
        minlength=48
    )
    assert observed[kept].sum() == samples
    statistic = ((observed[kept] - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2).double(), statistic / 2) > 1e-3


@pytest.mark.parametrize("vocab", [7, 4999])
def test_a_mask_forbids_exactly_its_zero_bits(kernels, vocab):
    logits, rows = kernels.random(4, vocab), torch.tensor([3, 1])
    allowed = torch.rand(2, -(-vocab // 32) * 32) < 0.5
    bits = torch.from_numpy(np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32))
    expected = logits.clone()
    expected[rows] = logits[rows].masked_fill(~allowed[:, :vocab], -math.inf)
    for ops, own in ((kernels.ops, kernels.put(logits)), (kernels.reference, logits)):
        ops.mask(own, torch.tensor([-1, 1, -1, 0], dtype=torch.int32, device=ops.device), bits.to(ops.device))
        assert torch.equal(own.float().cpu(), expected)


@pytest.mark.parametrize("vocab", [7, 17001])
def test_log_softmax_equals_torchs_in_float64(kernels, vocab):
    logits = kernels.random(3, vocab, scale=4)
    logits[1, :-2] = -math.inf
    actual = kernels.ops.log_softmax(kernels.put(logits)).cpu()
    torch.testing.assert_close(actual, logits.double().log_softmax(-1).float(), rtol=0, atol=1e-5)
