"""What the engine loop needs of a scheduler. `Scheduler` is one, and under DP attention `DPScheduler` is."""

from typing import Protocol

from headrace.contract.messages import Finish
from headrace.contract.stats import SchedulerStats
from headrace.contract.step import StepResult
from headrace.scheduler.batch import ScheduledBatch
from headrace.scheduler.request import Request
from headrace.scheduler.request_table import RequestTable


class SchedulerInterface(Protocol):
    requests: RequestTable
    slots: int  # the most requests that can run at once
    pp_size: int
    needs_preemption: bool  # if set, the steps in flight must finish before the next is scheduled

    @property
    def num_running(self) -> int:
        """The requests that hold a slot. One that has finished keeps it until its last step has."""

    @property
    def idle(self) -> bool:
        """Whether no request holds a slot or waits for one."""

    def prepare(self, request: Request) -> Finish | None:
        """Sets a new request's adapter and cache salts. Returns an error if it cannot run."""

    def add(self, request: Request) -> None:
        """Queues a prepared request, which must be in `requests`."""

    def abort(self, request: Request, finish: Finish) -> None:
        """Ends a request, if it is queued or running."""

    def schedule(self, step_id: int, last_sampled: int) -> ScheduledBatch | None:
        """Builds the next step. Steps after `last_sampled` are still on their way through a pipeline."""

    def update_from_output(self, batch: ScheduledBatch, result: StepResult) -> None:
        """Applies the result of the oldest step in flight."""

    def retract(self) -> None:
        """Preempts every running request. No step may be in flight."""

    def flush(self) -> None:
        """Empties the prefix cache."""

    def load(self) -> SchedulerStats: ...
