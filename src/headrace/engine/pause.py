"""Pause and continue, and the weight updates and memory releases that no step may overlap."""

from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from headrace.contract.control import (
    BeginUpdate,
    ContinueGeneration,
    EndUpdate,
    PauseGeneration,
    ReleaseMemory,
    ResumeMemory,
    UpdateFromDisk,
    UpdateFromGroup,
    UpdateFromTensors,
    UpdateVersion,
    UpdateWeights,
    WeightUpdater,
    tags_of,
)
from headrace.contract.messages import EngineState, Finish
from headrace.engine.control import Handler
from headrace.engine.mm_reencode import MultiModalReencoder
from headrace.engine.pending import PendingRequests
from headrace.engine.weight_version import WeightVersion
from headrace.errors import RequestError
from headrace.quoting import some
from headrace.scheduler import Request, RequestStatus, SchedulerInterface

RELEASED = Finish("abort", "The engine's memory is released. Call resume_memory_occupation first.", 503)


class Task(NamedTuple):
    work: Callable[[], Any]
    needs: Future[Any] | None
    outcome: Future[Any]


class PauseController:
    """Tasks run in the order of their arrival, each once the requests before it have ended or are paused."""

    def __init__(
        self,
        scheduler: SchedulerInterface,
        pending: PendingRequests,
        updater: WeightUpdater | None,
        version: WeightVersion,
        heartbeat: Callable[[], None],
    ) -> None:
        """`heartbeat` reassures the watchdog in a long task."""
        self._scheduler = scheduler
        self._requests = scheduler.requests
        self._pending = pending
        self._updater = updater
        self._version = version
        self._heartbeat = heartbeat
        self._reencoder = MultiModalReencoder(scheduler, pending)
        self._paused = False
        self._between_updates = False
        self._tasks: deque[Task] = deque()

    @property
    def handlers(self) -> dict[type, Handler]:
        handlers: dict[type, Handler] = {
            PauseGeneration: self._pause,
            ContinueGeneration: self._continue,
            UpdateVersion: lambda call: self._version.set(call.new_version),
            BeginUpdate: lambda _: self._queue(partial(self._set_between_updates, True)),
            EndUpdate: lambda _: self._queue(partial(self._set_between_updates, False)),
        }
        if updater := self._updater:
            for kind in (UpdateFromDisk, UpdateFromTensors, UpdateFromGroup):
                handlers[kind] = partial(self._fetch, updater)
            handlers[ReleaseMemory] = partial(self._ask_to_release, updater)
            handlers[ResumeMemory] = lambda call: self._queue(partial(updater.resume, tags_of(call)))
        return handlers

    @property
    def active(self) -> bool:
        """Whether new requests are deferred. While they are not, the loop needs neither `run_tasks` nor `release`."""
        return bool(self._tasks or self.paused or self._requests.count(RequestStatus.DEFERRED))

    @property
    def paused(self) -> bool:
        """Whether no step may be scheduled."""
        return self._interrupted or bool(self._reencoder)

    @property
    def engine_state(self) -> EngineState:
        return EngineState(self._version.name, self.paused)

    @property
    def _interrupted(self) -> bool:
        return self._paused or self._between_updates or self._cannot_compute

    @property
    def _cannot_compute(self) -> bool:
        return bool(self._updater and (self._updater.released or self._updater.undefined))

    def run_tasks(self) -> None:
        """Runs the tasks that are ready. A step is in flight only while unpaused requests run, and then none is."""
        while self._tasks and self._quiet() and ((needs := self._tasks[0].needs) is None or needs.done()):
            work, _, outcome = self._tasks.popleft()
            try:
                outcome.set_result(work())
            except RequestError as error:
                outcome.set_exception(RequestError(str(error)))  # without the traceback, which holds tensors
        if self._reencoder and not self._interrupted:
            self._reencoder.advance()

    def release(self) -> list[Request]:
        """The deferred requests, once no pause or task is open. If the engine then cannot compute, they fail."""
        if self._paused or self._between_updates or self._tasks:
            return []
        if not self._cannot_compute:
            return [] if self._reencoder else self._requests.with_status(RequestStatus.DEFERRED)
        assert self._updater is not None
        finish = RELEASED if self._updater.released else _undefined(self._updater.undefined)
        for request in self._requests.with_status(RequestStatus.DEFERRED):
            self._requests.finish(request, finish)
        return []

    def _quiet(self) -> bool:
        return (self.paused or (self._scheduler.idle and not self._pending)) and not self._pending.encoding

    def _queue(self, work: Callable[[], Any], needs: Future[Any] | None = None) -> Future[Any]:
        self._tasks.append(task := Task(work, needs, Future()))
        return task.outcome

    def _pause(self, call: PauseGeneration) -> None:
        self._paused = True
        if call.mode == "retract":
            self._scheduler.retract()

    def _continue(self, _: ContinueGeneration) -> None:
        self._paused = False

    def _set_between_updates(self, opens: bool) -> None:
        self._between_updates = opens

    def _fetch(self, updater: WeightUpdater, call: UpdateWeights) -> Future[Any]:
        fetched = updater.fetch(call)
        return self._queue(lambda: self._update(updater.prepare(fetched.result()), call), fetched)

    def _update(self, write: Callable[[Callable[[], None]], bool], call: UpdateWeights) -> int:
        if call.flush_cache:
            self._flush()
        if write(self._heartbeat) and call.flush_cache:
            self._reencoder.expire()
        if call.weight_version is None:
            self._version.unnamed_updates += 1
        else:
            self._version.set(call.weight_version)
        return self._scheduler.num_running + self._requests.num_queued + len(self._pending)

    def _ask_to_release(self, updater: WeightUpdater, call: ReleaseMemory) -> Future[Any]:
        self._require_no_running()
        return self._queue(partial(self._release, updater, call))

    def _release(self, updater: WeightUpdater, call: ReleaseMemory) -> None:
        self._require_no_running()
        self._flush()
        updater.release(tags_of(call))

    def _require_no_running(self) -> None:
        if self._scheduler.num_running or (not self.paused and (self._requests.num_queued or self._pending)):
            raise RequestError(
                "Memory cannot be released while requests run. Wait for them, or pause with the mode abort or retract."
            )

    def _flush(self) -> None:
        self._scheduler.flush()
        self._pending.flush()
        self._pending.invalidate_media()


def _undefined(names: Collection[str]) -> Finish:
    message = (
        f"Some weights are undefined, after a release of their memory or an update that failed: {some(names)}. "
        "Send them with update_weights_from_disk, _tensor or _distributed. "
        "--enable-weights-cpu-backup keeps them through a release."
    )
    return Finish("abort", message, 503)
