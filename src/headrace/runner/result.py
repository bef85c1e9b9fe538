"""A step's results, from device tensors to a `StepResult`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from headrace.contract.sampling import Score
from headrace.contract.step import Step, StepResult
from headrace.ops.transfer import Download
from headrace.sampling import Processors, ScoreTensors, to_scores

REJECTED = -1
"""Stands in for a token that was drawn after a wrong draft."""


@dataclass
class DeviceResult:
    tokens: Tensor | None = None  # [S]
    drafts: Tensor | None = None  # [rows that sample, 1 + k]: how many are promising, then the drafts
    scores: list[tuple[list[int], ScoreTensors]] = field(default_factory=list)  # with the samples that they are of
    prompt_scores: list[tuple[int, ScoreTensors]] = field(default_factory=list)  # with their row


class Pending:
    def __init__(self, step: Step, result: DeviceResult, processors: Processors, device: torch.device) -> None:
        self._processors = processors
        self._step = step
        self._result = result
        wanted = [tensor for tensor in (result.tokens, result.drafts) if tensor is not None]
        wanted += (tensor for _, tensors in (*result.scores, *result.prompt_scores) for tensor in tensors)
        self._download = Download(wanted, device)

    def ready(self) -> bool:
        return self._download.ready()

    def wait(self) -> StepResult:
        arrived = iter(self._download.wait())
        samples = self._step.samples
        firsts = list(accumulate(samples, initial=0))
        drawn = [] if self._result.tokens is None else next(arrived)
        tokens = [drawn[first : first + count] for first, count in zip(firsts, samples, strict=False)]
        if max(samples) > 1:
            tokens = [[token for token in row if token != REJECTED] for row in tokens]

        drafts: dict[int, list[int]] = {}
        promising: dict[int, int] = {}
        if self._result.drafts is not None:
            sampling_rows = (row for row, count in enumerate(samples) if count)
            for row, proposal in zip(sampling_rows, next(arrived), strict=True):
                promising[row], *drafts[row] = proposal
        failures = self._processors.commit(self._step, tokens, drafts)
        return StepResult(
            tokens, drafts, promising, self._scores(arrived, firsts, tokens), self._prompt_scores(arrived), failures
        )

    def _scores(self, arrived: Iterator[Any], firsts: list[int], tokens: list[list[int]]) -> dict[int, list[Score]]:
        by_sample: dict[int, Score] = {}
        for members, _ in self._result.scores:
            by_sample.update(zip(members, to_scores(arrived), strict=True))
        return {
            row: [by_sample[first + index] for index in range(len(tokens[row]))]
            for row, first in enumerate(firsts[:-1] if by_sample else ())
            if tokens[row] and first in by_sample
        }

    def _prompt_scores(self, arrived: Iterator[Any]) -> dict[int, list[Score]]:
        by_row: dict[int, list[Score]] = defaultdict(list)
        for row, _ in self._result.prompt_scores:
            by_row[row] += to_scores(arrived)
        return dict(by_row)
