"""plan(n+1) → forward(n+1) → commit(n) → masks(n+1) → sample(n+1)

Committing a step and building the masks of the next hide under that next step's forward pass. A pipeline of
p stages is filled first, so there the forward pass is that of step n+p.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from headrace.contract.messages import (
    TOKEN_BYTES,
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
from headrace.engine.handoff import Handoff
from headrace.engine.intermission import Intermission
from headrace.engine.meter import Meter
from headrace.grammar import GrammarCompiler, MaskBuilder
from headrace.scheduler import Lanes, Plan, Request

GATE_POLL_SECONDS = 0.002
ABORTED = Finish("abort", "Aborted")


class Flight(NamedTuple):
    lane: int
    plan: Plan
    result: PendingResult


class EngineLoop:
    def __init__(
        self,
        lanes: Lanes,
        runners: Sequence[Runner],
        grammars: GrammarCompiler,
        send: Callable[[Report], None],
        overlap: bool = True,
        heartbeat_seconds: float = 1.0,
        encoder: Encoder | None = None,
        trainee: Trainee | None = None,
        handoff: Handoff | None = None,
        meter: Meter | None = None,
    ) -> None:
        self.errands = Errands()
        self.after_step: Callable[[], None] = lambda: None
        self._lanes = lanes
        self._runners = runners
        self._requests: WeakSet[Request] = WeakSet()
        self._gate = Gate(grammars, encoder, handoff, most_encoded=2 * lanes.slots)
        self._intermission = Intermission(lanes, self._gate, trainee, self._requests, self._beat)
        self.errands.handlers |= self._intermission.handlers
        self._handoff = handoff
        if handoff is not None:
            handoff.weights = self._intermission.weights
        self._standing = Standing()
        self._meter = meter or Meter()
        self._send = send
        self._overlap = overlap
        self._heartbeat_seconds = heartbeat_seconds
        self._unsampled: deque[list[Plan]] = deque()
        self._flights: list[Flight] = []
        self._constraints = Constraints(lanes, [MaskBuilder(runner.mask_space) for runner in runners])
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
        if self._handoff:
            self._handoff.advance()
        plans = []
        if not self._intermission.halted:
            self._open_gate()
            plans = self._lanes.plan()
            self._lanes.move_pages()
        if plans:
            self._unsampled.append(plans)
            for lane in reversed(range(len(plans))):  # the first is this process's own, and may wait for the others
                self._runners[lane].forward(plans[lane].step)
        self._retire()
        self._report()  # now, so that a front end in this process works while masks are built, which needs no GIL
        if self._unsampled and self._lanes.starved:  # preempting needs an idle device
            self._drain()
            self._report()
        elif self._unsampled and (len(self._unsampled) == self._lanes.stages or not plans):
            self._sample()
            # Nothing is gained by running ahead of a result that is there.
            if not self._overlap or all(flight.result.ready() for flight in self._flights):
                self._retire()
                self._report()

    def _receive(self, inbox: SimpleQueue[Sequence[Command]]) -> list[Command]:
        """All commands that have arrived. With nothing else to do, this blocks."""
        commands: list[Command] = []
        halted = self._intermission.halted
        if halted or self._lanes.idle:
            self._meter.rest()
            polls = self.errands or self._handoff or (self._gate and not halted)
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
                self._lanes.abort(request_id, ABORTED)
            case Call(call_id, "load"):
                self._replies.append(Reply(call_id, True, self._load()))
            case Call(call_id, "metrics"):
                self._replies.append(Reply(call_id, True, self._load(), self._expert_load()))
            case Call(call_id, "flush_cache"):
                self._drain()  # a step in flight may be the last that a finished request waits for
                halted = self._intermission.halted
                if idle := not self._lanes.running if halted else self._lanes.idle and not self._gate:
                    self._lanes.flush()
                    self._gate.flush()
                self._replies.append(Reply(call_id, idle, self._load()))
            case Errand():
                self._drain()
                self.errands.start(command)
            case Stop():
                self._stopped = True

    def _load(self) -> Load:
        load = self._lanes.load()
        held = [*(each.submit for each in self._gate), *self._intermission.deferred.values()]
        return replace(
            load,
            waiting=load.waiting + len(held),
            waiting_tokens=load.waiting_tokens + sum(len(each.packed_prompt) for each in held) // TOKEN_BYTES,
            compiling=self._gate.compiling,
            throughput=self._meter.throughput,
        )

    def _expert_load(self) -> dict[int, list[int]]:
        loads = [runner.expert_load() for runner in self._runners]
        return {layer: list(map(sum, zip(*(load[layer] for load in loads), strict=True))) for layer in loads[0]}

    def _admit(self) -> None:
        self._refusals += self._intermission.refuse()
        for submit in self._intermission.admit():
            if submit.constraint is None and submit.bootstrap is None and not submit.media:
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
        self._lanes.add(request, submit.dp_rank)
        return request

    def _sample(self) -> None:
        """The oldest step that has not been. The one before it must have retired."""
        plans = self._unsampled.popleft()
        self._lanes.sampling(plans)
        for lane in reversed(range(len(plans))):
            if (plan := plans[lane]).requests:
                pending = self._runners[lane].sample(plan.step, self._constraints.masks(lane, plan))
                self._flights.append(Flight(lane, plan, pending))

    def _retire(self) -> None:
        if not self._flights:
            return
        tokens = 0
        while self._flights:
            lane, plan, pending = self._flights.pop()
            result = pending.wait()
            self._lanes.commit(lane, plan, result)
            self._constraints.advance(plan, result)
            tokens += sum(map(len, result.tokens))
        self._meter.count_step(tokens)
        if self._meter.line_due:
            self._meter.log(self._load())
        self.after_step()

    def _drain(self) -> None:
        self._retire()
        while self._unsampled:
            self._sample()
            self._retire()

    def _beat(self) -> None:
        if time.monotonic() - self._last_report >= self._heartbeat_seconds:
            self._report()

    def _report(self) -> None:
        outputs = self._refusals + self._lanes.take_outputs()
        standing = self._intermission.standing
        if standing.weight_version != self._standing.weight_version:  # tokens count for the version they arrive under
            outputs += [request.report() for request in self._requests if request.unreported]
        self._constraints.forget(outputs)
        self._gate.forget(output.id for output in outputs if output.finish)
        for errand_id, result, refusal in self.errands.finished() if self.errands else ():
            self._replies.append(Reply(errand_id, refusal is None, self._load(), result=result, refusal=refusal))
        now = time.monotonic()
        seats = self._lanes.running if self._lanes.waiting else None
        changed = seats != self._seats or standing != self._standing
        if outputs or self._replies or changed or now - self._last_report >= self._heartbeat_seconds:
            self._send(Report(outputs, self._replies, seats, standing if changed else None))
            self._standing = standing
            self._seats = seats
            self._refusals = []
            self._replies = []
            self._last_report = now
