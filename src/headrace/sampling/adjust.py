"""Changes to logits before the draw. Each takes the float32 logits of all samples, and changes some rows in place.

Penalties keep no state: they count the tokens that stand before a sample in the token table, drafts included. So
speculation has nothing to roll back, and preemption nothing to replay.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.contract.sampling import SamplingParams
from headrace.contract.step import Masks
from headrace.ops.transfer import upload

SUPPRESSED = -1e30
"""Finite, so that a grammar which allows nothing but a stop still has a token to offer."""


def penalize(logits: Tensor, rows: Tensor, params: Sequence[SamplingParams], outputs: Tensor, real: Tensor) -> None:
    """`outputs` is [rows, n]: the ids that each row has generated, padded where `real` is false."""
    penalties = [(each.repetition_penalty, each.frequency_penalty, each.presence_penalty) for each in params]
    repetition, frequency, presence = upload(penalties, np.float32, logits.device)[:, :, None].unbind(1)
    chosen = logits[rows]
    counts = torch.zeros_like(chosen).scatter_add_(1, outputs.long(), real.float())
    penalized = torch.where(chosen > 0, chosen / repetition, chosen * repetition) - counts * frequency - presence
    logits[rows] = torch.where(counts > 0, penalized, chosen)


def suppress_stops(logits: Tensor, stops: Sequence[tuple[int, int, int]], positions: Tensor) -> None:
    """Each of `stops` is a row, a stop id, and the first position at which that id may stand."""
    rows, token_ids, earliest = upload(stops, np.int64, logits.device).unbind(1)
    logits[rows, token_ids] = logits[rows, token_ids].masked_fill(positions[rows] < earliest, SUPPRESSED)


def apply_masks(logits: Tensor, masks: Masks) -> None:
    rows = upload(masks.samples, np.int64, logits.device)
    packed = upload(np.frombuffer(masks.bits, np.uint8).reshape(len(masks.samples), -1, 1), np.uint8, logits.device)
    bits = packed >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def add_biases(logits: Tensor, biases: Sequence[tuple[int, int, float]]) -> None:
    """Each of `biases` is a row, a token id and what to add."""
    rows, token_ids = upload([bias[:2] for bias in biases], np.int64, logits.device).unbind(1)
    logits[rows, token_ids] += upload([bias[2] for bias in biases], np.float32, logits.device)
