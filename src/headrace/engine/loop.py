"""plan(n+1) → forward(n+1) → commit(n) → masks(n+1) → sample(n+1)

Committing a step and building the masks of the next hide under that next step's forward pass.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from headrace.contract.messages import (
    Abort,
    Call,
    Command,
    Errand,
    Finish,
    Load,
    Output,
    Reply,
    Report,
    Standing,
    Stop,
    Submit,
)
from headrace.contract.orders import Trainee
from headrace.contract.step import PendingResult, Runner
from headrace.engine.constraints import Constraints
from headrace.engine.encoder import Encoder
from headrace.engine.errands import Errands
from headrace.engine.gate import Gate
from headrace.engine.intermission import Intermission
from headrace.grammar import GrammarCompiler, MaskBuilder
from headrace.scheduler import Plan, Request, Scheduler

GATE_POLL_SECONDS = 0.002
ABORTED = Finish("abort", "Aborted")


class Flight(NamedTuple):
    plan: Plan
    result: PendingResult


class EngineLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        grammars: GrammarCompiler,
        send: Callable[[Report], None],
        overlap: bool = True,
        heartbeat_seconds: float = 1.0,
        encoder: Encoder | None = None,
        trainee: Trainee | None = None,
    ) -> None:
        self.errands = Errands()
        self._scheduler = scheduler
        self._runner = runner
        self._gate = Gate(grammars, encoder, most_encoded=2 * scheduler.slots)
        self._intermission = Intermission(scheduler, self._gate, trainee, self._beat)
        self.errands.handlers |= self._intermission.handlers
        self._standing = Standing()
        self._send = send
        self._overlap = overlap
        self._heartbeat_seconds = heartbeat_seconds
        self._flight: Flight | None = None
        self._constraints = Constraints(scheduler, MaskBuilder(runner.mask_space))
        self._requests: WeakSet[Request] = WeakSet()
        self._refusals: list[Output] = []  # of requests that never reached the scheduler
        self._replies: list[Reply] = []
        self._last_report = time.monotonic()
        self._seats: int | None = None
        self._stopped = False

    def run(self, inbox: SimpleQueue[Sequence[Command]]) -> None:
        try:
            while not self._stopped:
                self.turn(self._receive(inbox))
        finally:
            self._gate.close()

    def turn(self, commands: Sequence[Command] = ()) -> None:
        for command in commands:
            self._obey(command)
        self._intermission.run_tasks()
        self._admit()
        plan = None
        if not self._intermission.halted:
            self._open_gate()
            plan = self._scheduler.plan()
        if plan:
            self._runner.forward(plan.step)
        self._retire()
        self._report()  # now, so that a front end in this process works while masks are built, which needs no GIL
        if plan:
            self._flight = Flight(plan, self._runner.sample(plan.step, self._constraints.masks(plan)))
            # Nothing is gained by running ahead of a result that is there, and preempting needs an idle device.
            if not self._overlap or self._scheduler.starved or self._flight.result.ready():
                self._retire()
                self._report()

    def _receive(self, inbox: SimpleQueue[Sequence[Command]]) -> list[Command]:
        """All commands that have arrived. With nothing else to do, this blocks."""
        commands: list[Command] = []
        halted = self._intermission.halted
        if halted or self._scheduler.idle:
            polls = self.errands or (self._gate and not halted)
            with suppress(Empty):  # requests that are paused still count on the heartbeat
                commands += inbox.get(
                    timeout=GATE_POLL_SECONDS if polls else self._heartbeat_seconds if halted else None
                )
        while not inbox.empty():
            commands += inbox.get()
        return commands

    def _obey(self, command: Command) -> None:
        match command:
            case Submit():
                self._intermission.deferred[command.id] = command
                self._admit()
            case Abort(request_id):
                if self._intermission.deferred.pop(request_id, None) or self._gate.drop(request_id):
                    self._refusals.append(Output(request_id, [], finish=ABORTED))
                self._scheduler.abort(request_id, ABORTED)
            case Call(call_id, "load"):
                self._replies.append(Reply(call_id, True, self._load()))
            case Call(call_id, "metrics"):
                self._replies.append(Reply(call_id, True, self._load(), self._runner.expert_load()))
            case Call(call_id, "flush_cache"):
                self._retire()  # the step in flight may be the last that a finished request waits for
                halted = self._intermission.halted
                if idle := not self._scheduler.running if halted else self._scheduler.idle and not self._gate:
                    self._scheduler.cache.flush()
                    self._gate.flush()
                self._replies.append(Reply(call_id, idle, self._load()))
            case Errand():
                self._retire()
                self.errands.start(command)
            case Stop():
                self._stopped = True

    def _load(self) -> Load:
        load = self._scheduler.load()
        return replace(load, waiting=load.waiting + len(self._gate) + len(self._intermission.deferred))

    def _admit(self) -> None:
        self._refusals += self._intermission.refuse()
        for submit in self._intermission.admit():
            if submit.constraint is None and not submit.media:
                self._schedule(submit)
            else:
                self._gate.hold(submit)

    def _open_gate(self) -> None:
        for submit, outcome in self._gate.release():
            if isinstance(outcome, Finish):
                self._refusals.append(Output(submit.id, [], finish=outcome))
                continue
            request = self._schedule(submit)
            if outcome is not None:
                self._constraints.add(request, outcome)

    def _schedule(self, submit: Submit) -> Request:
        self._requests.add(request := Request(submit))
        self._scheduler.add(request)
        return request

    def _retire(self) -> None:
        if self._flight is None:
            return
        plan, pending = self._flight
        self._flight = None
        result = pending.wait()
        self._scheduler.commit(plan, result)
        self._constraints.advance(plan, result)

    def _beat(self) -> None:
        if time.monotonic() - self._last_report >= self._heartbeat_seconds:
            self._report()

    def _report(self) -> None:
        outputs = self._refusals + self._scheduler.take_outputs()
        standing = self._intermission.standing
        if standing.weight_version != self._standing.weight_version:  # tokens count for the version they arrive under
            outputs += [request.report() for request in self._requests if request.unreported]
        self._constraints.forget(outputs)
        self._gate.forget(output.id for output in outputs if output.finish)
        for errand_id, result, refusal in self.errands.finished() if self.errands else ():
            self._replies.append(Reply(errand_id, refusal is None, self._load(), result=result, refusal=refusal))
        now = time.monotonic()
        seats = len(self._scheduler.running) if self._scheduler.waiting else None
        changed = seats != self._seats or standing != self._standing
        if outputs or self._replies or changed or now - self._last_report >= self._heartbeat_seconds:
            self._send(Report(outputs, self._replies, seats, standing if changed else None))
            self._standing = standing
            self._seats = seats
            self._refusals = []
            self._replies = []
            self._last_report = now
