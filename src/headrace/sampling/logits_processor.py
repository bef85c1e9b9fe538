"""Logits processors: the public interface, and the state that the engine keeps for them."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from torch import Tensor

from headrace.contract.messages import Finish
from headrace.contract.step import NewRequest, Step

State = TypeVar("State")

logger = logging.getLogger(__name__)


class LogitsProcessor(Generic[State]):
    """Changes one sequence's logits, by a state that is a fold over that sequence's tokens.

    One instance serves every request, so whatever belongs to a sequence must be in its state. The engine may advance
    a state along drafts that are then thrown away, and may build it anew from the start.
    """

    def init(self, params: Mapping[str, Any], prompt_ids: Sequence[int]) -> State:
        """`params` is the request's `custom_params`. Raising refuses the request with a 400."""
        return cast(State, None)

    def advance(self, state: State, token_id: int) -> State:
        """The state after a generated token. It must not change the state that it is given."""
        return state

    def apply(self, state: State, logits: Tensor) -> Tensor:
        """`logits` is [vocabulary] in float32, on the model's device, and may be changed in place."""
        raise NotImplementedError


class ProcessorError(Exception):
    def __init__(self, name: str, method: str, cause: BaseException) -> None:
        message = f"The logits processor {name} failed in {method}: {type(cause).__name__}: {cause}"
        self.finish = Finish("abort", message, 400 if method == "init" else 500)


@dataclass
class ProcessorState:
    """The processors of one sequence."""

    request: NewRequest
    pending_tokens: list[int]  # generated tokens that `states` have yet to advance over
    states: list[Any] | None = None
    drafts: list[int] = field(default_factory=list)  # the drafter's latest
    failure: tuple[int, Finish] | None = None  # in the step in flight: at which of its samples, and why


class Processors:
    def __init__(self, registry: Mapping[str, LogitsProcessor[Any]] | None) -> None:
        """With no `registry`, it leaves all logits alone: for a rank whose samples are discarded."""
        self._registry = registry or {}
        self._enabled = registry is not None
        self._sequences: dict[int, ProcessorState] = {}  # by slot

    @property
    def names(self) -> list[str]:
        return sorted(self._registry)

    def add_requests(self, new_requests: Sequence[NewRequest]) -> None:
        for new in new_requests if self._enabled else ():
            self._sequences.pop(new.slot, None)
            if new.sampling.processors:
                self._sequences[new.slot] = ProcessorState(new, pending_tokens=new.tokens[new.prompt_length :].tolist())

    def apply(self, step: Step, logits: Tensor) -> None:
        """The step before must have been committed."""
        first = 0
        for row, slot in enumerate(step.slots if self._sequences else ()):
            if (samples := step.samples[row]) and (sequence := self._sequences.get(slot)):
                self._apply(sequence, step.drafts.get(row) or sequence.drafts, logits[first : first + samples])
            first += samples

    def commit(self, step: Step, tokens: list[list[int]], drafts: Mapping[int, list[int]]) -> dict[int, Finish]:
        """Returns the rows that have failed, and cuts their tokens short."""
        failures = {}
        for row, slot in enumerate(step.slots if self._sequences else ()):
            if tokens[row] and (sequence := self._sequences.get(slot)):
                # A failure after a rejected draft is no failure: the sequence never gets there.
                if sequence.failure and sequence.failure[0] < len(tokens[row]):
                    sample, failures[row] = sequence.failure
                    del tokens[row][sample:]
                    del self._sequences[slot]
                sequence.failure = None
                sequence.pending_tokens += tokens[row]
                sequence.drafts = drafts.get(row, [])
        return failures

    def _apply(self, sequence: ProcessorState, drafts: list[int], logits: Tensor) -> None:
        names = sequence.request.sampling.processors
        sample = 0
        try:
            states = sequence.states = self._catch_up(sequence)
            for sample, row in enumerate(logits):
                if sample:
                    states = self._advance(names, states, drafts[sample - 1])
                for name, state in zip(names, states, strict=True):
                    self._apply_one(name, state, row)
        except ProcessorError as error:
            sequence.failure = (sample, error.finish)

    def _apply_one(self, name: str, state: Any, logits: Tensor) -> None:
        changed = self._call(name, "apply", state, logits)
        try:
            if not (isinstance(changed, Tensor) and changed.shape == logits.shape):
                raise TypeError(f"it must return a tensor of {len(logits)} logits")
            logits.copy_(changed.detach())
        except (TypeError, RuntimeError) as error:
            raise ProcessorError(name, "apply", error) from error

    def _catch_up(self, sequence: ProcessorState) -> list[Any]:
        new, states = sequence.request, sequence.states
        if states is None:
            params, prompt = new.sampling.processor_params, tuple(new.tokens[: new.prompt_length].tolist())
            states = [self._call(name, "init", json.loads(params), prompt) for name in new.sampling.processors]
        for token_id in sequence.pending_tokens:
            states = self._advance(new.sampling.processors, states, token_id)
        sequence.pending_tokens = []
        return states

    def _advance(self, names: Sequence[str], states: list[Any], token_id: int) -> list[Any]:
        return [self._call(name, "advance", state, token_id) for name, state in zip(names, states, strict=True)]

    def _call(self, name: str, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._registry[name], method)(*arguments)
        except (Exception, SystemExit) as error:
            logger.debug("The logits processor %s raised.", name, exc_info=True)
            raise ProcessorError(name, method, error) from error
