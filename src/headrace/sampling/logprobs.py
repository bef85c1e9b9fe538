from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.contract.sampling import LOGPROB_FLOOR, LogprobQuery, Score
from headrace.ops import Ops
from headrace.ops.transfer import upload


class ScoreTensors(NamedTuple):
    logprobs: Tensor  # [n, 1 + top + chosen]: of the token itself, of the best, and of those asked for
    top_ids: Tensor  # [n, top]
    hidden: Tensor  # [n, hidden size or 0]

    def to_scores(self) -> list[Score]:
        return [
            Score(values[0], list(zip(ids, values[1:], strict=False)), values[1 + len(ids) :], hidden)
            for values, ids, hidden in zip(*(tensor.tolist() for tensor in self), strict=True)
        ]


def score(ops: Ops, logits: Tensor, hidden: Tensor, token_ids: Tensor, query: LogprobQuery) -> ScoreTensors:
    """All values come from one log-softmax, so a token has the same one in every list."""
    logprobs = ops.log_softmax(logits)
    top_ids = logprobs.topk(query.top).indices
    columns = [token_ids[:, None].long(), top_ids]
    if query.token_ids:
        columns.append(upload(query.token_ids, np.int64, logits.device).expand(len(logits), -1))
    wanted = logprobs.gather(1, torch.cat(columns, dim=1))
    wanted = wanted.nan_to_num(nan=LOGPROB_FLOOR).clamp(min=LOGPROB_FLOOR)
    return ScoreTensors(wanted, top_ids, hidden[:, : None if query.hidden else 0].clone())  # the next pass reuses it
