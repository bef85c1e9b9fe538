import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.drafting import NgramDrafter

DEPTH = 5


def look_back(text):
    """What followed the latest of the longest matches, of two to six tokens. None if there is none."""
    for size in range(min(6, len(text) - 1), 1, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return (text[end:] * DEPTH)[:DEPTH]
    return None


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), min_size=1, max_size=3))
def test_drafts_continue_the_longest_and_latest_match(texts):
    table = torch.tensor([(text + [1] * 40)[:40] for text in texts], dtype=torch.int32)
    drafter = NgramDrafter(table, torch.tensor([len(text) - 1 for text in texts]))
    proposals = drafter.propose(range(len(texts)), 30, DEPTH).tolist()
    for text, row, (promising, *drafts) in zip(texts, table.tolist(), proposals, strict=True):
        assert (drafts if promising else None) == look_back(text)
        assert row[: len(text) + DEPTH] == text + drafts
