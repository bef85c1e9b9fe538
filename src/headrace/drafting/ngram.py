"""Drafts by looking back: what followed the last time that the text ended as it does now."""

import torch
from torch import Tensor

LONGEST_MATCH = 6
SHORTEST_MATCH = 2  # after one matching token, a guess is wrong too often to be worth its cost


class NgramDrafter:
    def __init__(self, drafts: int) -> None:
        self._drafts = drafts

    def propose(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        width = tokens.shape[1]
        lengths = lengths[:, None]
        ends = torch.arange(1, width + 1, device=tokens.device)
        backwards = torch.arange(1, LONGEST_MATCH + 1, device=tokens.device)
        suffix = tokens.gather(1, (lengths - backwards).clamp(min=0))  # the last token first

        # matched[r, i]: how many tokens before ends[i] equal those before the row's own end
        padded = torch.nn.functional.pad(tokens, (LONGEST_MATCH - 1, 0), value=-1)
        matching = ends < lengths
        matched = torch.zeros_like(tokens)
        for back in range(LONGEST_MATCH):
            first = LONGEST_MATCH - 1 - back
            matching &= padded[:, first : first + width] == suffix[:, back, None]
            matched += matching

        # The longest match wins, and of equals the latest.
        best = (matched * (width + 1) + ends).argmax(1, keepdim=True)
        source = (best + 1).minimum(lengths - 1)
        # A continuation that runs into the row's end is a loop, and goes round again.
        offsets = torch.arange(self._drafts, device=tokens.device) % (lengths - source)
        promising = (matched.gather(1, best)[:, 0] >= SHORTEST_MATCH) * self._drafts
        return tokens.gather(1, source + offsets), promising
