"""Drafts by looking back: what followed the last time that the text ended as it does now."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.ops.transfer import upload

LONGEST_MATCH = 6
SHORTEST_MATCH = 2  # after one matching token, a guess is wrong too often to be worth its cost


class NgramDrafter:
    def __init__(self, tokens: Tensor, computed: Tensor) -> None:
        """Both are the runner's tables, by slot."""
        self._tokens = tokens
        self._computed = computed

    def propose(self, slots: Sequence[int], longest: int, depth: int) -> Tensor:
        rows = upload(slots, np.int64, self._tokens.device)
        lengths = self._computed[rows, None] + 1
        drafts, promising = self._look_back(self._tokens[rows, :longest], lengths, depth)
        self._tokens[rows[:, None], lengths + torch.arange(depth, device=rows.device)] = drafts
        return torch.cat([promising, drafts], dim=1)

    @staticmethod
    def _look_back(tokens: Tensor, lengths: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """`tokens` is [R, n], and padded past `lengths`, [R, 1]."""
        width = tokens.shape[1]
        ends = torch.arange(1, width + 1, device=tokens.device)
        later = torch.arange(LONGEST_MATCH - 1, -1, -1, dtype=torch.uint8, device=tokens.device)  # within a run
        suffix = tokens.gather(1, (lengths - 1 - later).clamp_(min=0))

        # matched[r, i]: how many tokens before ends[i] equal those before the row's own end
        runs = torch.nn.functional.pad(tokens, (LONGEST_MATCH - 1, 0), value=-1).unfold(1, width, 1)
        matched = torch.where(runs == suffix[:, :, None], LONGEST_MATCH, later[:, None]).amin(1)
        matched = matched.int().mul_(ends < lengths)

        # The longest match wins, and of equals the latest.
        best = (matched * (width + 1) + ends).argmax(1, keepdim=True)
        source = (best + 1).minimum(lengths - 1)
        # A continuation that runs into the row's end is a loop, and goes round again.
        offsets = torch.arange(depth, device=tokens.device) % (lengths - source)
        promising = (matched.gather(1, best) >= SHORTEST_MATCH) * depth
        return tokens.gather(1, source + offsets), promising
