"""MoE expert load: allocates each layer's top-k id buffer, and counts the tokens routed to each expert."""

import numpy as np
import torch

from headrace.models import Runnable
from headrace.ops import Ops
from headrace.ops.sizes import round_up
from headrace.ops.transfer import upload


class ExpertLoad:
    def __init__(self, model: Runnable, ops: Ops, step_tokens: int) -> None:
        self._moes = model.layer_moes
        self._last = model.sizes.layers - 1
        self._max_top_k = max((each.routes for each in model.moes), default=0)
        self._ids = ops.zeros((len(model.moes), round_up(step_tokens, 4) * self._max_top_k), torch.int32)
        for memory, moe in zip(self._ids, model.moes, strict=True):
            moe.topk_ids = memory[: step_tokens * moe.routes].view(step_tokens, -1)
        # The last column collects the ids that are not routed experts.
        experts = max((each.router.experts for each in self._moes.values()), default=0)
        self._counts = ops.zeros((len(self._moes), experts + 1), torch.int64)

    def count(self, tokens: int, outputs: int) -> None:
        """Counts the last forward pass, whose last layer ran only on the tokens whose outputs are needed."""
        if not self._moes:
            return
        device, spare = self._ids.device, self._counts.shape[1] - 1
        ends = [(outputs if index == self._last else tokens) * each.routes for index, each in self._moes.items()]
        ids = self._ids[: len(ends), : tokens * self._max_top_k].long()
        stale = torch.arange(ids.shape[1], device=device) >= upload(ends, np.int64, device)[:, None]
        self._counts.scatter_add_(1, ids.clamp_(0, spare).masked_fill_(stale, spare), torch.ones_like(ids))

    def read(self) -> dict[int, list[int]]:
        """By layer. This waits for the device."""
        return dict(zip(self._moes, self._counts[:, :-1].tolist(), strict=True))
