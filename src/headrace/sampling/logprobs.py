"""Logprobs of sampled and prompt tokens."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.contract.sampling import LOGPROB_FLOOR, Logprob, LogprobQuery
from headrace.ops import Ops
from headrace.ops.transfer import upload


class LogprobTensors(NamedTuple):
    logprobs: Tensor  # [n, 1 + top + chosen]: of the token itself, of the best, and of those asked for
    top_ids: Tensor  # [n, top]

    def to_logprobs(self) -> list[Logprob]:
        return [
            Logprob(values[0], list(zip(ids, values[1:], strict=False)), values[1 + len(ids) :])
            for values, ids in zip(self.logprobs.tolist(), self.top_ids.tolist(), strict=True)
        ]


def compute_logprobs(ops: Ops, logits: Tensor, token_ids: Tensor, query: LogprobQuery) -> LogprobTensors:
    """All values come from one log-softmax, so a token has the same one in every list."""
    logprobs = ops.log_softmax(logits)
    top_ids = logprobs.topk(query.top).indices
    columns = [token_ids[:, None].long(), top_ids]
    if query.token_ids:
        columns.append(upload(query.token_ids, np.int64, logits.device).expand(len(logits), -1))
    wanted = logprobs.gather(1, torch.cat(columns, dim=1))
    return LogprobTensors(wanted.nan_to_num(nan=LOGPROB_FLOOR).clamp(min=LOGPROB_FLOOR), top_ids)
