"""Penalties, logit bias and `min_new_tokens`. Each changes some rows of all samples' float32 logits in place.

Penalties keep no state: they count the tokens that stand before a sample in the token table, drafts included. So
speculation has nothing to roll back, and preemption nothing to replay.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.contract.sampling import SamplingParams
from headrace.ops.transfer import upload

Ids = NDArray[np.int64]

SUPPRESSED = -1e30
"""Finite, so that a grammar which allows nothing but suppressed tokens still has one to offer."""


def penalize(logits: Tensor, rows: Tensor, params: Sequence[SamplingParams], outputs: Tensor, real: Tensor) -> None:
    """`outputs` is [rows, n]: the ids that each row has generated, padded where `real` is false."""
    penalties = [(each.repetition_penalty, each.frequency_penalty, each.presence_penalty) for each in params]
    repetition, frequency, presence = upload(penalties, np.float32, logits.device)[:, :, None].unbind(1)
    chosen = logits[rows]
    counts = torch.zeros_like(chosen).scatter_add_(1, outputs.long(), real.float())
    penalized = torch.where(chosen > 0, chosen / repetition, chosen * repetition) - counts * frequency - presence
    logits[rows] = torch.where(counts > 0, penalized, chosen)


def suppress_stops(logits: Tensor, stop_ids: Mapping[int, Ids], earliest: Sequence[int], positions: Tensor) -> None:
    """By row: its stop ids, and the first position at which they may stand."""
    rows, token_ids = _indices(stop_ids, logits.device)
    lengths = [len(ids) for ids in stop_ids.values()]
    too_early = positions[rows] < upload(np.repeat(earliest, lengths), np.int64, logits.device)
    chosen = logits[rows, token_ids]
    logits[rows, token_ids] = torch.where(too_early, chosen.clamp(max=SUPPRESSED), chosen)


def add_biases(logits: Tensor, token_ids: Mapping[int, Ids], biases: Sequence[NDArray[np.float32]]) -> None:
    """By row: some token ids, and what to add to each."""
    logits[_indices(token_ids, logits.device)] += upload(np.concatenate(biases), np.float32, logits.device)


def _indices(token_ids: Mapping[int, Ids], device: torch.device) -> tuple[Tensor, ...]:
    rows = np.repeat(list(token_ids), [len(ids) for ids in token_ids.values()])
    return upload((rows, np.concatenate(list(token_ids.values()))), np.int64, device).unbind(0)
