"""Logprobs of sampled and prompt tokens, and the hidden states and routed experts that a request may ask for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.contract.sampling import LOGPROB_FLOOR, Logprob, LogprobQuery
from headrace.ops import Ops
from headrace.ops.transfer import upload


class AuxOutputs(NamedTuple):
    """What else a forward pass can tell of its outputs."""

    hidden: Tensor
    routed_experts: Callable[[Tensor], Tensor]  # of the given ones


class LogprobTensors(NamedTuple):
    logprobs: Tensor  # [n, 1 + top + chosen]: of the token itself, of the best, and of those asked for
    top_ids: Tensor  # [n, top]
    hidden: Tensor  # [n, hidden size or 0]
    experts: Tensor  # [n, layers * top k or 0] int32

    def to_scores(self) -> list[Logprob]:
        rows = zip(
            self.logprobs.tolist(), self.top_ids.tolist(), self.hidden.tolist(), self.experts.numpy(), strict=True
        )
        return [
            Logprob(
                values[0], list(zip(ids, values[1:], strict=False)), values[1 + len(ids) :], hidden, experts.tobytes()
            )
            for values, ids, hidden, experts in rows
        ]


def score(
    ops: Ops, logits: Tensor, token_ids: Tensor, query: LogprobQuery, aux_outputs: AuxOutputs, outputs: Tensor
) -> LogprobTensors:
    """All values come from one log-softmax, so a token has the same one in every list."""
    logprobs = ops.log_softmax(logits)
    top_ids = logprobs.topk(query.top).indices
    columns = [token_ids[:, None].long(), top_ids]
    if query.token_ids:
        columns.append(upload(query.token_ids, np.int64, logits.device).expand(len(logits), -1))
    wanted = logprobs.gather(1, torch.cat(columns, dim=1))
    wanted = wanted.nan_to_num(nan=LOGPROB_FLOOR).clamp(min=LOGPROB_FLOOR)
    nothing = top_ids[:, :0]
    hidden = aux_outputs.hidden[outputs] if query.hidden else nothing
    return LogprobTensors(wanted, top_ids, hidden, aux_outputs.routed_experts(outputs) if query.experts else nothing)
