"""The sampler: holds each slot's sampling parameters. A step whose rows ask for nothing special costs one op."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.contract.sampling import LogprobQuery, SamplingParams
from headrace.contract.step import NewRequest
from headrace.distributed import Group
from headrace.ops import Ops, SamplerTable
from headrace.ops.transfer import upload
from headrace.sampling.logprobs import LogprobTensors, compute_logprobs
from headrace.sampling.penalties import add_biases, penalize, suppress_stops


class Samples(NamedTuple):
    """The S positions at which a step samples a token."""

    host_slots: list[int]
    slots: Tensor  # [S]
    positions: Tensor  # [S], where the sampled token will stand
    last_position: int  # an upper bound on those


class LogitAdjustments:
    """A slot whose logits are changed before sampling."""

    def __init__(self, new: NewRequest) -> None:
        params = self.params = new.sampling
        self.prompt_length = new.prompt_length
        self.stop_ids = np.array(list(params.stop_ids if params.min_new_tokens else ()), np.int64)
        self.bias_ids = np.array([token_id for token_id, _ in params.logit_bias], np.int64)
        self.biases = np.array([bias for _, bias in params.logit_bias], np.float32)


class Sampler:
    def __init__(self, ops: Ops, slots: int, vocab_size: int, tp_group: Group | None = None) -> None:
        """Of a `tp_group`, only the first rank has masks and processors, so it broadcasts its tokens to the others."""
        self._tp_group = tp_group
        self.queries: dict[int, LogprobQuery] = {}  # by slot
        self._adjusted: dict[int, LogitAdjustments] = {}
        self._ops = ops
        self._vocab_size = vocab_size
        self._table = SamplerTable(ops.zeros((slots, 4), torch.float32), ops.zeros((slots,), torch.int64))

    def add_requests(self, new_requests: Sequence[NewRequest]) -> None:
        settings = []
        for new in new_requests:
            params = new.sampling
            inverse_temperature = 1 / params.temperature if params.temperature else 0.0
            settings.append((inverse_temperature, params.top_k or self._vocab_size, params.top_p, params.min_p))
            self._adjusted.pop(new.slot, None)
            self.queries.pop(new.slot, None)
            if _penalizes(params) or params.min_new_tokens or params.logit_bias or params.processors:
                self._adjusted[new.slot] = LogitAdjustments(new)
            if new.extras and new.extras.logprobs:
                self.queries[new.slot] = new.extras.logprobs
        slots, seeds = self._upload([(new.slot, new.sampling.seed) for new in new_requests]).unbind(1)
        self._table.settings[slots] = upload(settings, np.float32, self._ops.device)
        self._table.seeds[slots] = seeds

    def is_plain(self, slots: Sequence[int]) -> bool:
        """None of them needs `adjust`, a logits processor or `logprobs`."""
        return self._adjusted.keys().isdisjoint(slots) and self.queries.keys().isdisjoint(slots)

    def adjust(self, logits: Tensor, samples: Samples, tokens: Tensor) -> Tensor:
        """Penalties and biases, partly in place. `tokens` is the token table."""
        adjusted = {row: self._adjusted[slot] for row, slot in enumerate(samples.host_slots) if slot in self._adjusted}
        if not adjusted:
            return logits
        logits = logits.float()

        if penalized := {row: each for row, each in adjusted.items() if _penalizes(each.params)}:
            rows, firsts = self._upload([(row, each.prompt_length) for row, each in penalized.items()]).unbind(1)
            most = samples.last_position - min(each.prompt_length for each in penalized.values())
            columns = firsts[:, None] + torch.arange(most, device=logits.device)
            outputs = tokens[samples.slots[rows, None], columns.clamp(max=tokens.shape[1] - 1)]
            params = [each.params for each in penalized.values()]
            penalize(logits, rows, params, outputs, columns < samples.positions[rows, None])
        if held := {row: each for row, each in adjusted.items() if len(each.stop_ids)}:
            earliest = [each.prompt_length + each.params.min_new_tokens for each in held.values()]
            suppress_stops(logits, {row: each.stop_ids for row, each in held.items()}, earliest, samples.positions)
        if biased := {row: each for row, each in adjusted.items() if len(each.biases)}:
            biases = [each.biases for each in biased.values()]
            add_biases(logits, {row: each.bias_ids for row, each in biased.items()}, biases)
        return logits

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        sampled = self._ops.sample(logits, slots, positions, self._table)
        return self._tp_group.broadcast(sampled) if self._tp_group else sampled

    def logprobs(self, logits: Tensor, samples: Samples, sampled: Tensor) -> list[tuple[list[int], LogprobTensors]]:
        """Logprobs before the filters, for groups of samples that ask the same."""
        groups: dict[LogprobQuery, list[int]] = defaultdict(list)
        for row, slot in enumerate(samples.host_slots):
            if query := self.queries.get(slot):
                groups[replace(query, prompt_from=None)].append(row)
        scored = []
        for query, members in groups.items():
            rows = self._upload(members)
            chosen = logits[rows].float()
            if not query.original:
                inverse_temperature = self._table.settings[samples.slots[rows], :1]
                chosen *= inverse_temperature.masked_fill(inverse_temperature == 0, 1.0)
            scored.append((members, compute_logprobs(self._ops, chosen, sampled[rows], query)))
        return scored

    def _upload(self, integers: Sequence[int] | Sequence[tuple[int, int]]) -> Tensor:
        return upload(integers, np.int64, self._ops.device)


def _penalizes(params: SamplingParams) -> bool:
    return bool(params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1)
