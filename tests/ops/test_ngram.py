"""The ops of speculative decoding: n-gram lookup, and the recall of hidden states."""

import random

import torch

from headrace.contract.kv_cache_spec import HiddenStateSpec
from tests.ops.test_compressed_kv import PAGE, batch_of

DEPTH = 5


def ngram_propose(text):
    """What followed the latest of the longest matches, of two to six tokens. None if there is none."""
    for size in range(min(6, len(text) - 1), 1, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return (text[end:] * DEPTH)[:DEPTH]
    return None


def test_drafts_continue_the_longest_and_latest_match(kernels):
    rng = random.Random(0)
    sizes = [*((length, 3) for length in (*range(1, 9), *range(1, 30))), (4097, 4), (9000, 7), (9000, 5000)]
    texts = [[rng.randrange(vocab) for _ in range(length)] for length, vocab in sizes]
    slots = [-1, *reversed(range(1, len(texts)))]
    for ops in kernels:
        tokens = torch.tensor([text + [1] * (9010 - len(text)) for text in texts], dtype=torch.int32, device=ops.device)
        computed, rows = (torch.tensor(each, device=ops.device) for each in ([len(text) - 1 for text in texts], slots))
        proposals = ops.zeros((len(slots), 1 + DEPTH), torch.int32)
        ops.ngram_propose(proposals, tokens, computed, rows, 2, 6)
        assert not proposals[0].any()
        for slot, (num_valid_drafts, *drafts) in zip(slots[1:], proposals[1:].tolist(), strict=True):
            assert (drafts if num_valid_drafts else None) == ngram_propose(texts[slot])
            assert tokens[slot, : len(texts[slot]) + DEPTH + 1].tolist() == [*texts[slot], *drafts, 1]


def test_a_token_recalls_what_the_one_before_it_stored(kernels):
    table = kernels.put(torch.tensor([[3, 1, 4], [2, 5, 6]], dtype=torch.int32))
    cache = kernels.ops.new_cache(HiddenStateSpec(40).layout, 7, PAGE, table)
    states, batch = kernels.random(38, 40), batch_of([(1, 35), (0, 3)], [0, 0], kernels.put)
    kernels.ops.store(kernels.put(states), cache, batch)
    assert kernels.ops.recall(cache, batch).float().cpu().equal(states[[0, *range(34), 35, 35, 36]])
