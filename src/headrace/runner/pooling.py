"""The head of a pooling model, which gives one vector for each input."""

import numpy as np
import torch
from torch import Tensor

from headrace.contract.extras import Extras
from headrace.contract.kv_cache import EngineLimits
from headrace.contract.step import NOT_A_NUMBER, Masks, Step, StepResult
from headrace.models import PoolingModel
from headrace.ops.transfer import Download
from headrace.runner.input_buffers import Shape


class PendingVectors:
    def __init__(self, step: Step, vectors: Tensor) -> None:
        self._samples = step.samples
        self._download = Download(vectors.device)
        self._vectors = self._download(vectors[: step.outputs].to(torch.float32, copy=True))
        self._download.seal()

    def ready(self) -> bool:
        return self._download.ready()

    def wait(self) -> StepResult:
        """Like a request for no tokens, an input ends with one sample, whose token is dropped."""
        self._download.wait()
        ended, vectors = [row for row, samples in enumerate(self._samples) if samples], self._vectors.numpy()
        extras = {row: Extras(embedding=each.tobytes()) for row, each in zip(ended, vectors, strict=True)}
        failures = {ended[index]: NOT_A_NUMBER for index in np.flatnonzero(np.isnan(vectors).any(1))}
        tokens = [[] if row in failures else [0] * samples for row, samples in enumerate(self._samples)]
        return StepResult(tokens=tokens, extras=extras, failures=failures)


class PoolingHead:
    def __init__(self, model: PoolingModel, capacity: EngineLimits) -> None:
        self.vectors = model.ops.zeros((capacity.step_tokens, model.width), torch.float32)  # a pass leaves them here

    def sample(self, step: Step, shape: Shape, masks: Masks | None) -> PendingVectors:
        return PendingVectors(step, self.vectors)
