"""N-gram (prompt lookup) drafting: proposes what followed the last earlier occurrence of the sequence's ending."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.ops import Ops
from headrace.ops.transfer import stage

MATCH_SIZES = (2, 6)  # after one matching token, a guess is wrong too often to be worth its cost
NO_SLOT = -1


class NgramDrafter:
    """Padding and further drafts cost next to nothing, so one graph serves every batch and depth."""

    def __init__(self, ops: Ops, tokens: Tensor, computed: Tensor, max_drafts: int) -> None:
        """Both tensors are the runner's tables, by slot."""
        self._ops = ops
        self._tables = tokens, computed
        self._slots = torch.full((len(tokens),), NO_SLOT, device=ops.device)
        self._proposals = ops.zeros((len(tokens), 1 + max_drafts), torch.int32)
        self._run: Callable[[], Tensor] = self._search

    def warm_up(self, capture: bool) -> None:
        self._search()
        if capture:
            _, self._run = self._ops.capture(self._search)

    def propose(self, slots: Sequence[int], depth: int) -> Tensor:
        rows = np.full(len(self._slots), NO_SLOT)
        rows[: len(slots)] = slots
        self._slots.copy_(stage(rows, np.int64, self._ops.device), non_blocking=self._slots.is_cuda)
        return self._run()[: len(slots), : 1 + depth].clone()

    def _search(self) -> Tensor:
        self._ops.ngram_propose(self._proposals, *self._tables, self._slots, *MATCH_SIZES)
        return self._proposals
