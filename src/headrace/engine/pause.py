"""Stops the loop for a trainer: pauses, and the work on weights and memory that no step may overlap."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from headrace.contract.control import (
    BeginUpdates,
    Continue,
    EndUpdates,
    Pause,
    Release,
    Resume,
    SetVersion,
    UpdateWeights,
    WeightUpdater,
)
from headrace.contract.messages import EngineRequest, EngineState, Finish, RequestOutput
from headrace.engine.control import Handler
from headrace.engine.mm_reencode import MultiModalReencoder
from headrace.engine.pending import PendingRequests
from headrace.errors import RequestError
from headrace.quoting import some
from headrace.scheduler import DPScheduler, Request

RELEASED = Finish("abort", "The engine's memory is released. Call resume_memory_occupation first.", 503)


class Task(NamedTuple):
    work: Callable[[], Any]
    needs: Future[Any] | None
    outcome: Future[Any]


class PauseController:
    """Tasks run in the order of their arrival, each once the requests before it have ended or are paused."""

    def __init__(
        self,
        scheduler: DPScheduler,
        gate: PendingRequests,
        updater: WeightUpdater | None,
        requests: Iterable[Request],
        beat: Callable[[], None],
    ) -> None:
        """`requests` is a view of those that the lanes have. `beat` tells the watchdog that a long task advances."""
        self._scheduler = scheduler
        self._gate = gate
        self._updater = updater
        self._beat = beat
        self._renewal = MultiModalReencoder(scheduler, gate, requests)
        self._paused = False
        self._between_updates = False
        self._version: str | None = None
        self._unnamed_updates = 0
        self._flushes = 0
        self._tasks: deque[Task] = deque()
        self.deferred: dict[int, EngineRequest] = {}  # by id: requests that have arrived meanwhile

    @property
    def handlers(self) -> dict[type, Handler]:
        handlers: dict[type, Handler] = {
            Pause: self._pause,
            Continue: self._continue,
            SetVersion: self._set_version,
            BeginUpdates: lambda _: self._queue(partial(self._bracket, True)),
            EndUpdates: lambda _: self._queue(partial(self._bracket, False)),
        }
        if updater := self._updater:
            handlers[UpdateWeights] = partial(self._fetch, updater)
            handlers[Release] = partial(self._ask_to_release, updater)
            handlers[Resume] = lambda order: self._queue(partial(updater.resume, order.tags))
        return handlers

    @property
    def paused(self) -> bool:
        """No step may be planned."""
        return self._interrupted or bool(self._renewal)

    @property
    def engine_state(self) -> EngineState:
        return EngineState(self._version, self.paused)

    def weights(self) -> tuple[str | None, int]:
        """Their version, and the updates that have given none since."""
        return self._version, self._unnamed_updates

    @property
    def _interrupted(self) -> bool:
        return self._paused or self._between_updates or self._unable

    @property
    def _unable(self) -> bool:
        return bool(self._updater and (self._updater.released or self._updater.undefined))

    def refuse(self) -> list[RequestOutput]:
        """Ends the deferred requests if nothing can be computed, and nobody has announced a reason to wait."""
        if not self.deferred or not self._unable or self._paused or self._between_updates or self._tasks:
            return []
        assert self._updater is not None
        finish = RELEASED if self._updater.released else _undefined(self._updater.undefined)
        deferred, self.deferred = self.deferred, {}
        return [RequestOutput(request_id, [], finish=finish) for request_id in deferred]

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

    def admit(self) -> Iterator[EngineRequest]:
        if not self.deferred or self._tasks or self.paused:
            return
        deferred, self.deferred = self.deferred, {}
        for submit in deferred.values():
            if submit.media and self._flushes:  # all that is kept of a medium goes by its key
                stamp = self._flushes.to_bytes(8)
                submit = replace(submit, media=tuple(replace(each, key=each.key + stamp) for each in submit.media))
            yield submit

    def _quiet(self) -> bool:
        return (self.paused or (self._scheduler.idle and not self._gate)) and not self._gate.encoding

    def _queue(self, work: Callable[[], Any], needs: Future[Any] | None = None) -> Future[Any]:
        self._tasks.append(task := Task(work, needs, Future()))
        return task.outcome

    def _pause(self, order: Pause) -> None:
        self._paused = True
        if order.retract:
            self._scheduler.retract()

    def _continue(self, _: Continue) -> None:
        self._paused = False

    def _set_version(self, order: SetVersion) -> None:
        self._version, self._unnamed_updates = order.version, 0

    def _bracket(self, opens: bool) -> None:
        self._between_updates = opens

    def _fetch(self, updater: WeightUpdater, order: UpdateWeights) -> Future[Any]:
        fetched = updater.fetch(order.source)
        return self._queue(lambda: self._update(updater.prepare(fetched.result()), order), fetched)

    def _update(self, write: Callable[[Callable[[], None]], bool], order: UpdateWeights) -> int:
        if order.flush_cache:
            self._flush()
        if write(self._beat) and order.flush_cache:
            self._renewal.expire()
        self._unnamed_updates += 1
        if order.version is not None:
            self._set_version(SetVersion(order.version))
        return self._scheduler.running + self._scheduler.waiting + len(self._gate)

    def _ask_to_release(self, updater: WeightUpdater, order: Release) -> Future[Any]:
        self._demand_free_pages()
        return self._queue(partial(self._release, updater, order))

    def _release(self, updater: WeightUpdater, order: Release) -> None:
        self._demand_free_pages()
        self._flush()
        updater.release(order.tags)

    def _demand_free_pages(self) -> None:
        if self._scheduler.running or (not self.paused and (self._scheduler.waiting or self._gate)):
            raise RequestError(
                "Memory cannot be released while requests run. Wait for them, or pause with the mode abort or retract."
            )

    def _flush(self) -> None:
        self._scheduler.flush()
        self._gate.flush()
        self._flushes += 1


def _undefined(names: Collection[str]) -> Finish:
    message = (
        f"Some weights are undefined, after a release of their memory or an update that failed: {some(names)}. "
        "Send them with update_weights_from_disk, _tensor or _distributed. "
        "--enable-weights-cpu-backup keeps them through a release."
    )
    return Finish("abort", message, 503)
