"""Copies a step's results from the device, and turns them into a `StepResult`."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from headrace.contract.sampling import Logprob
from headrace.contract.step import NOT_A_NUMBER, Step, StepResult
from headrace.ops import NO_TOKEN
from headrace.ops.transfer import Download
from headrace.sampling import LogprobTensors, Processors

REJECTED = -1
"""Stands in for a token that was sampled after a rejected draft."""


@dataclass
class DeviceResult:
    tokens: Tensor | None = None  # [S]
    drafts: Tensor | None = None  # [rows that propose, 1 + depth]: how many drafts are valid, then the drafts
    scores: list[tuple[list[int], LogprobTensors]] = field(default_factory=list)  # with the samples that they are of
    prompt_scores: list[tuple[int, LogprobTensors]] = field(default_factory=list)  # with their row


class Pending:
    def __init__(self, step: Step, result: DeviceResult, processors: Processors, device: torch.device) -> None:
        self._step = step
        self._processors = processors
        download = self._download = Download(device)
        self._result = DeviceResult(
            tokens=None if result.tokens is None else download(result.tokens),
            drafts=None if result.drafts is None else download(result.drafts),
            scores=[(samples, LogprobTensors(*map(download, tensors))) for samples, tensors in result.scores],
            prompt_scores=[(row, LogprobTensors(*map(download, tensors))) for row, tensors in result.prompt_scores],
        )
        download.seal()

    def ready(self) -> bool:
        return self._download.ready()

    def wait(self) -> StepResult:
        self._download.wait()
        firsts = list(accumulate(self._step.samples, initial=0))
        sampled = [] if self._result.tokens is None else self._result.tokens.tolist()
        tokens = [sampled[first:end] for first, end in pairwise(firsts)]
        if REJECTED in sampled:
            tokens = [[token for token in row if token != REJECTED] for row in tokens]
        broken = [row for row, each in enumerate(tokens) if NO_TOKEN in each] if NO_TOKEN in sampled else []
        for row in broken:
            del tokens[row][tokens[row].index(NO_TOKEN) :]
        drafts, num_valid_drafts = self._drafts()
        failures = dict.fromkeys(broken, NOT_A_NUMBER) | self._processors.commit(self._step, tokens, drafts)
        return StepResult(
            tokens, drafts, num_valid_drafts, self._scores(firsts, tokens), self._prompt_scores(), failures
        )

    def _drafts(self) -> tuple[dict[int, list[int]], dict[int, int]]:
        drafts: dict[int, list[int]] = {}
        num_valid_drafts: dict[int, int] = {}
        if self._result.drafts is not None:
            for row, proposal in zip(self._step.proposing, self._result.drafts.tolist(), strict=True):
                num_valid_drafts[row], drafts[row] = min(proposal[0], self._step.depth), proposal[1:]
        return drafts, num_valid_drafts

    def _scores(self, firsts: list[int], tokens: list[list[int]]) -> dict[int, list[Logprob]]:
        by_sample: dict[int, Logprob] = {}
        for samples, tensors in self._result.scores:
            by_sample.update(zip(samples, tensors.to_scores(), strict=True))
        return {
            row: [by_sample[first + index] for index in range(len(tokens[row]))]
            for row, first in enumerate(firsts[:-1] if by_sample else ())
            if tokens[row] and first in by_sample
        }

    def _prompt_scores(self) -> dict[int, list[Logprob]]:
        by_row: dict[int, list[Logprob]] = defaultdict(list)
        for row, tensors in self._result.prompt_scores:
            by_row[row] += tensors.to_scores()
        return dict(by_row)
