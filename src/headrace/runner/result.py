"""Copies a step's results from the device, and turns them into a `StepResult`."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from headrace.contract.extras import Extras
from headrace.contract.step import NOT_A_NUMBER, Step, StepResult
from headrace.ops import NO_TOKEN
from headrace.ops.transfer import Download
from headrace.runner.extras import Gathered
from headrace.sampling import LogprobTensors, Processors

REJECTED = -1
"""Stands in for a token that was sampled after a rejected draft."""


@dataclass
class DeviceResult:
    tokens: Tensor | None = None  # [S]
    drafts: Tensor | None = None  # [rows that propose, 1 + depth]: how many drafts are valid, then the drafts
    logprobs: list[tuple[list[int], LogprobTensors]] = field(default_factory=list)  # with the samples that they are of
    prompt_logprobs: list[tuple[int, LogprobTensors]] = field(default_factory=list)  # with their row
    hidden_states: Gathered | None = None
    routed_experts: Gathered | None = None


class Pending:
    def __init__(self, step: Step, result: DeviceResult, processors: Processors, device: torch.device) -> None:
        self._step = step
        self._processors = processors
        download = self._download = Download(device)
        hidden_states, experts = result.hidden_states, result.routed_experts
        self._result = DeviceResult(
            tokens=None if result.tokens is None else download(result.tokens),
            drafts=None if result.drafts is None else download(result.drafts),
            logprobs=[(samples, LogprobTensors(*map(download, each))) for samples, each in result.logprobs],
            prompt_logprobs=[(row, LogprobTensors(*map(download, each))) for row, each in result.prompt_logprobs],
            hidden_states=hidden_states and hidden_states._replace(values=download(hidden_states.values)),
            routed_experts=experts and experts._replace(values=download(experts.values)),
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
            tokens=tokens,
            drafts=drafts,
            num_valid_drafts=num_valid_drafts,
            extras=self._extras(tokens),
            failures=failures,
        )

    def _drafts(self) -> tuple[dict[int, list[int]], dict[int, int]]:
        drafts: dict[int, list[int]] = {}
        num_valid_drafts: dict[int, int] = {}
        if self._result.drafts is not None:
            for row, proposal in zip(self._step.proposing, self._result.drafts.tolist(), strict=True):
                num_valid_drafts[row], drafts[row] = min(proposal[0], self._step.depth), proposal[1:]
        return drafts, num_valid_drafts

    def _extras(self, tokens: list[list[int]]) -> dict[int, Extras]:
        result, samples = self._result, self._step.samples
        by_row: dict[int, Extras] = defaultdict(Extras)
        for row, tensors in result.prompt_logprobs:
            by_row[row].prompt_logprobs += tensors.to_logprobs()
        if result.logprobs:
            row_of = [row for row, count in enumerate(samples) for _ in range(count)]
            for members, tensors in result.logprobs:
                for sample, logprob in zip(members, tensors.to_logprobs(), strict=True):
                    by_row[row_of[sample]].logprobs.append(logprob)
        if gathered := result.hidden_states:
            for row, vector in zip(gathered.rows, gathered.values.tolist(), strict=True):
                by_row[row].hidden_states.append(vector)
        if gathered := result.routed_experts:
            for row, expert_ids in zip(gathered.rows, gathered.values.numpy(), strict=True):
                by_row[row].routed_experts.append(expert_ids.tobytes())
        for row, extras in by_row.items():
            extras.drop_last(samples[row] - len(tokens[row]))
        return dict(by_row)
