"""Holds each slot's sampling settings. A step whose rows ask for nothing special costs one op."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.contract.sampling import LogprobQuery, SamplingParams
from headrace.contract.step import Join, Masks
from headrace.ops import Ops, SamplerTable
from headrace.ops.transfer import upload
from headrace.sampling.adjust import add_biases, apply_masks, penalize, suppress_stops
from headrace.sampling.logprobs import ScoreTensors, score


class Samples(NamedTuple):
    """The S places at which a step draws a token."""

    host_slots: list[int]
    slots: Tensor  # [S]
    positions: Tensor  # [S], where the drawn token will stand
    last_position: int  # an upper bound on those


class Adjusted(NamedTuple):
    """A slot whose logits are changed before the draw."""

    params: SamplingParams
    prompt_length: int


class Sampler:
    def __init__(self, ops: Ops, slots: int, vocab_size: int) -> None:
        self.queries: dict[int, LogprobQuery] = {}  # by slot
        self._adjusted: dict[int, Adjusted] = {}
        self._ops = ops
        self._vocab_size = vocab_size
        self._table = SamplerTable(ops.zeros((slots, 4), torch.float32), ops.zeros((slots,), torch.int64))

    def join(self, joins: Sequence[Join]) -> None:
        settings = []
        for join in joins:
            params = join.sampling
            inverse_temperature = 1 / params.temperature if params.temperature else 0.0
            settings.append((inverse_temperature, params.top_k or self._vocab_size, params.top_p, params.min_p))
            self._adjusted.pop(join.slot, None)
            self.queries.pop(join.slot, None)
            if _penalizes(params) or params.min_new_tokens or params.logit_bias:
                self._adjusted[join.slot] = Adjusted(params, join.prompt_length)
            if join.logprobs is not None:
                self.queries[join.slot] = join.logprobs
        slots, seeds = self._upload([(join.slot, join.sampling.seed) for join in joins]).unbind(1)
        self._table.settings[slots] = upload(settings, np.float32, self._ops.device)
        self._table.seeds[slots] = seeds

    def adjust(self, logits: Tensor, samples: Samples, masks: Masks | None, tokens: Tensor) -> Tensor:
        """Penalties, then masks, then biases. `tokens` is the token table. `logits` may be overwritten."""
        adjusted = {row: self._adjusted[slot] for row, slot in enumerate(samples.host_slots) if slot in self._adjusted}
        if not adjusted and masks is None:
            return logits
        logits = logits.float()

        if penalized := {row: each for row, each in adjusted.items() if _penalizes(each.params)}:
            rows, firsts = self._upload([(row, each.prompt_length) for row, each in penalized.items()]).unbind(1)
            most = samples.last_position - min(each.prompt_length for each in penalized.values())
            columns = firsts[:, None] + torch.arange(most, device=logits.device)
            outputs = tokens[samples.slots[rows, None], columns.clamp(max=tokens.shape[1] - 1)]
            params = [each.params for each in penalized.values()]
            penalize(logits, rows, params, outputs, columns < samples.positions[rows, None])
        stops = [
            (row, token_id, prompt_length + params.min_new_tokens)
            for row, (params, prompt_length) in adjusted.items()
            if params.min_new_tokens
            for token_id in params.stop_ids
        ]
        if stops:
            suppress_stops(logits, stops, samples.positions)
        if masks is not None:
            apply_masks(logits, masks)
        if biases := [(row, *bias) for row, each in adjusted.items() for bias in each.params.logit_bias]:
            add_biases(logits, biases)
        return logits

    def draw(self, logits: Tensor, samples: Samples) -> Tensor:
        return self._ops.sample(logits, samples.slots, samples.positions, self._table)

    def score(self, logits: Tensor, samples: Samples, drawn: Tensor) -> list[tuple[list[int], ScoreTensors]]:
        """Logprobs after temperature and before the filters, for groups of samples that ask the same."""
        groups: dict[LogprobQuery, list[int]] = defaultdict(list)
        for row, slot in enumerate(samples.host_slots):
            if query := self.queries.get(slot):
                groups[LogprobQuery(query.top, query.token_ids)].append(row)
        scored = []
        for query, members in groups.items():
            rows = self._upload(members)
            inverse_temperature = self._table.settings[samples.slots[rows], :1]
            tempered = logits[rows].float() * inverse_temperature.masked_fill(inverse_temperature == 0, 1.0)
            scored.append((members, score(tempered, drawn[rows], query)))
        return scored

    def _upload(self, integers: Sequence[int] | Sequence[tuple[int, int]]) -> Tensor:
        return upload(integers, np.int64, self._ops.device)


def _penalizes(params: SamplingParams) -> bool:
    return bool(params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1)
