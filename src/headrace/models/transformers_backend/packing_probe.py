"""The packing probe: a small packed batch whose logits show whether a model mixes tokens outside attention."""

from itertools import accumulate

import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.models.model import Generative
from headrace.ops import Batch, SharedPrefixes

LENGTHS = (13, 21)
STEPS = (((0, 0, 13), (1, 0, 10)), ((1, 10, 21),))  # each row is a sequence, and the span of its positions
PAGE_SIZE = 32  # so a sequence has one page
FLOAT32_GAP = 1e-3
HALF_GAP = 0.15  # of the logprobs' own spread. Rounding moves them by a few hundredths of it


def sequences(model: Generative) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(model.sizes.vocab, (length,), generator=generator).to(model.ops.device) for length in LENGTHS]


def packed_logits(model: Generative, token_ids: list[Tensor]) -> list[Tensor]:
    """Each sequence's logits. The layers keep the KV caches that this creates until the runner replaces them."""
    ops = model.ops
    table = torch.zeros(len(LENGTHS), 4, dtype=torch.int32, device=ops.device)
    table[:, 0] = torch.arange(1, len(LENGTHS) + 1)
    for layer in model.kv_layers:
        layer.cache = ops.new_cache(replace(layer.spec.layout, exact=True), len(LENGTHS) + 1, PAGE_SIZE, table)
    logits = []
    for rows in STEPS:
        ids = torch.cat([token_ids[slot][first:end] for slot, first, end in rows]).int()
        hidden = model.run(ids, _batch(rows, ops.device), torch.arange(len(ids), device=ops.device))
        logits.append(model.logits(hidden))
    return list(torch.cat(logits).split(list(LENGTHS)))


def gap_and_bound(packed: Tensor, plain: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """In logprobs: the largest gap in float32, and in 16 bits the mean one."""
    packed, plain = packed.float().log_softmax(-1), plain.float().log_softmax(-1)
    gaps = (packed - plain).abs()
    if dtype == torch.float32:
        return float(gaps.max()), FLOAT32_GAP
    return float(gaps.mean()), HALF_GAP * float(plain.std(-1).mean())


def _batch(rows: tuple[tuple[int, int, int], ...], device: torch.device) -> Batch:
    counts = [end - first for _, first, end in rows]
    fields = (
        [slot for slot, first, end in rows for _ in range(first, end)],
        [position for _, first, end in rows for position in range(first, end)],
        list(accumulate(counts, initial=0)),
        list(range(len(rows))),
        [len(rows)],
    )
    slots, positions, starts, order, live_rows = (torch.tensor(each, device=device) for each in fields)
    shared = SharedPrefixes(*map(torch.zeros_like, (slots, starts, order, live_rows, order, order)))
    lengths = torch.tensor(LENGTHS, device=device)[slots]
    return Batch(slots, positions, starts, order, live_rows, shared, max(counts), rope_lengths=lengths)
