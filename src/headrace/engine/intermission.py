"""Stops the loop for a trainer: pauses, and the work on weights and memory that no step may overlap."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from headrace.contract.errors import RequestError
from headrace.contract.messages import Finish, Output, Standing, Submit
from headrace.contract.orders import (
    BeginUpdates,
    Continue,
    EndUpdates,
    Pause,
    Release,
    Resume,
    SetVersion,
    Trainee,
    UpdateWeights,
)
from headrace.contract.quoting import some
from headrace.engine.errands import Handler
from headrace.engine.gate import Gate
from headrace.engine.renewal import FeatureRenewal
from headrace.scheduler import Lanes, Request

RELEASED = Finish("abort", "The engine's memory is released. Call resume_memory_occupation first.", 503)


class Task(NamedTuple):
    work: Callable[[], Any]
    needs: Future[Any] | None
    outcome: Future[Any]


class Intermission:
    """Tasks run in the order of their arrival, each once the requests before it have ended or are paused."""

    def __init__(
        self, lanes: Lanes, gate: Gate, trainee: Trainee | None, requests: Iterable[Request], beat: Callable[[], None]
    ) -> None:
        """`requests` is a view of those that the lanes have. `beat` tells the watchdog that a long task advances."""
        self._lanes = lanes
        self._gate = gate
        self._trainee = trainee
        self._beat = beat
        self._renewal = FeatureRenewal(lanes, gate, requests)
        self._paused = False
        self._between_updates = False
        self._version: str | None = None
        self._unnamed_updates = 0
        self._flushes = 0
        self._tasks: deque[Task] = deque()
        self.deferred: dict[int, Submit] = {}  # by id: requests that have arrived meanwhile

    @property
    def handlers(self) -> dict[type, Handler]:
        handlers: dict[type, Handler] = {
            Pause: self._pause,
            Continue: self._continue,
            SetVersion: self._set_version,
            BeginUpdates: lambda _: self._queue(partial(self._bracket, True)),
            EndUpdates: lambda _: self._queue(partial(self._bracket, False)),
        }
        if trainee := self._trainee:
            handlers[UpdateWeights] = partial(self._fetch, trainee)
            handlers[Release] = partial(self._ask_to_release, trainee)
            handlers[Resume] = lambda order: self._queue(partial(trainee.resume, order.tags))
        return handlers

    @property
    def halted(self) -> bool:
        """No step may be planned."""
        return self._interrupted or bool(self._renewal)

    @property
    def standing(self) -> Standing:
        return Standing(self._version, self.halted)

    def weights(self) -> tuple[str | None, int]:
        """Their version, and the updates that have given none since."""
        return self._version, self._unnamed_updates

    @property
    def _interrupted(self) -> bool:
        return self._paused or self._between_updates or self._unable

    @property
    def _unable(self) -> bool:
        return bool(self._trainee and (self._trainee.released or self._trainee.undefined))

    def refuse(self) -> list[Output]:
        """Ends the deferred requests if nothing can be computed, and nobody has announced a reason to wait."""
        if not self.deferred or not self._unable or self._paused or self._between_updates or self._tasks:
            return []
        assert self._trainee is not None
        finish = RELEASED if self._trainee.released else _undefined(self._trainee.undefined)
        deferred, self.deferred = self.deferred, {}
        return [Output(request_id, [], finish=finish) for request_id in deferred]

    def run_tasks(self) -> None:
        """With no step in flight, unless requests are running and not paused."""
        while self._tasks and self._quiet() and ((needs := self._tasks[0].needs) is None or needs.done()):
            work, _, outcome = self._tasks.popleft()
            try:
                outcome.set_result(work())
            except RequestError as error:
                outcome.set_exception(RequestError(str(error)))  # without the traceback, which holds tensors
        if self._renewal and not self._interrupted:
            self._renewal.advance()

    def admit(self) -> Iterator[Submit]:
        if not self.deferred or self._tasks or self.halted:
            return
        deferred, self.deferred = self.deferred, {}
        for submit in deferred.values():
            if submit.media and self._flushes:  # all that is kept of a medium goes by its key
                stamp = self._flushes.to_bytes(8)
                submit = replace(submit, media=tuple(replace(each, key=each.key + stamp) for each in submit.media))
            yield submit

    def _quiet(self) -> bool:
        return (self.halted or (self._lanes.idle and not self._gate)) and not self._gate.encoding

    def _queue(self, work: Callable[[], Any], needs: Future[Any] | None = None) -> Future[Any]:
        self._tasks.append(task := Task(work, needs, Future()))
        return task.outcome

    def _pause(self, order: Pause) -> None:
        self._paused = True
        if order.retract:
            self._lanes.retract()

    def _continue(self, _: Continue) -> None:
        self._paused = False

    def _set_version(self, order: SetVersion) -> None:
        self._version, self._unnamed_updates = order.version, 0

    def _bracket(self, opens: bool) -> None:
        self._between_updates = opens

    def _fetch(self, trainee: Trainee, order: UpdateWeights) -> Future[Any]:
        fetched = trainee.fetch(order.source)
        return self._queue(lambda: self._update(trainee.prepare(fetched.result()), order), fetched)

    def _update(self, write: Callable[[Callable[[], None]], bool], order: UpdateWeights) -> int:
        if order.flush_cache:
            self._flush()
        if write(self._beat) and order.flush_cache:
            self._renewal.expire()
        self._unnamed_updates += 1
        if order.version is not None:
            self._set_version(SetVersion(order.version))
        return self._lanes.running + self._lanes.waiting + len(self._gate)

    def _ask_to_release(self, trainee: Trainee, order: Release) -> Future[Any]:
        self._demand_free_pages()
        return self._queue(partial(self._release, trainee, order))

    def _release(self, trainee: Trainee, order: Release) -> None:
        self._demand_free_pages()
        self._flush()
        trainee.release(order.tags)

    def _demand_free_pages(self) -> None:
        if self._lanes.running or (not self.halted and (self._lanes.waiting or self._gate)):
            raise RequestError(
                "Memory cannot be released while requests run. Wait for them, or pause with the mode abort or retract."
            )

    def _flush(self) -> None:
        self._lanes.flush()
        self._gate.flush()
        self._flushes += 1


def _undefined(names: Collection[str]) -> Finish:
    message = (
        f"Some weights are undefined, after a release of their memory or an update that failed: {some(names)}. "
        "Send them with update_weights_from_disk, _tensor or _distributed. "
        "--enable-weights-cpu-backup keeps them through a release."
    )
    return Finish("abort", message, 503)
