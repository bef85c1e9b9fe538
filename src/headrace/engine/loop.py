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

from headrace.contract.control import WeightUpdater
from headrace.contract.messages import (
    TOKEN_BYTES,
    Abort,
    Command,
    ControlRequest,
    ControlResponse,
    EngineOutputs,
    EngineRequest,
    EngineState,
    Finish,
    RequestOutput,
    SchedulerStats,
    StatsRequest,
    Stop,
)
from headrace.contract.step import PendingResult, Runner
from headrace.engine.control import ControlDispatcher
from headrace.engine.disaggregation.base import KVConnector
from headrace.engine.grammars import GrammarStates
from headrace.engine.mm_encoder import MultiModalEncoderThread
from headrace.engine.pause import PauseController
from headrace.engine.pending import PendingRequests
from headrace.engine.stats import StatsLogger
from headrace.grammar import GrammarCompiler, MaskBuilder
from headrace.scheduler import DPScheduler, Request, ScheduledBatch

GATE_POLL_SECONDS = 0.002
ABORTED = Finish("abort", "Aborted")


class InflightStep(NamedTuple):
    attn_dp_rank: int
    plan: ScheduledBatch
    result: PendingResult


class EngineLoop:
    def __init__(
        self,
        scheduler: DPScheduler,
        runners: Sequence[Runner],
        grammars: GrammarCompiler,
        send: Callable[[EngineOutputs], None],
        overlap: bool = True,
        heartbeat_seconds: float = 1.0,
        encoder: MultiModalEncoderThread | None = None,
        updater: WeightUpdater | None = None,
        kv_connector: KVConnector | None = None,
        meter: StatsLogger | None = None,
    ) -> None:
        self.control_requests = ControlDispatcher()
        self.after_step: Callable[[], None] = lambda: None
        self._scheduler = scheduler
        self._runners = runners
        self._requests: WeakSet[Request] = WeakSet()
        self._gate = PendingRequests(grammars, encoder, kv_connector, most_encoded=2 * scheduler.slots)
        self._intermission = PauseController(scheduler, self._gate, updater, self._requests, self._beat)
        self.control_requests.handlers |= self._intermission.handlers
        self._kv_connector = kv_connector
        if kv_connector is not None:
            kv_connector.weights = self._intermission.weights
        self._standing = EngineState()
        self._meter = meter or StatsLogger()
        self._send = send
        self._overlap = overlap
        self._heartbeat_seconds = heartbeat_seconds
        self._unsampled: deque[list[ScheduledBatch]] = deque()
        self._inflight_steps: list[InflightStep] = []
        self._constraints = GrammarStates(scheduler, [MaskBuilder(runner.mask_space) for runner in runners])
        self._refusals: list[RequestOutput] = []  # of requests that never reached the scheduler
        self._replies: list[ControlResponse] = []
        self._last_report = time.monotonic()
        self._seats: int | None = None
        self._stopped = False

    def run(self, inbox: SimpleQueue[Sequence[Command]]) -> None:
        try:
            while not self._stopped:
                self.step(self._receive(inbox))
        finally:
            self._gate.close()

    def step(self, commands: Sequence[Command] = ()) -> None:
        for command in commands:
            self._handle_input(command)
        self._intermission.run_tasks()
        self._admit()
        if self._kv_connector:
            self._kv_connector.advance()
        plans = []
        if not self._intermission.paused:
            self._open_gate()
            plans = self._scheduler.schedule()
            self._scheduler.move_pages()
        if plans:
            self._unsampled.append(plans)
            for attn_dp_rank in reversed(
                range(len(plans))
            ):  # the first is this process's own, and may wait for the others
                self._runners[attn_dp_rank].forward(plans[attn_dp_rank].step)
        self._process_outputs()
        self._report()  # now, so that a front end in this process works while masks are built, which needs no GIL
        if self._unsampled and self._scheduler.needs_preemption:  # preempting needs an idle device
            self._drain()
            self._report()
        elif self._unsampled and (len(self._unsampled) == self._scheduler.stages or not plans):
            self._sample()
            # Nothing is gained by running ahead of a result that is there.
            if not self._overlap or all(inflight.result.ready() for inflight in self._inflight_steps):
                self._process_outputs()
                self._report()

    def _receive(self, inbox: SimpleQueue[Sequence[Command]]) -> list[Command]:
        """All commands that have arrived. With nothing else to do, this blocks."""
        commands: list[Command] = []
        paused = self._intermission.paused
        if paused or self._scheduler.idle:
            self._meter.rest()
            polls = self.control_requests or self._kv_connector or (self._gate and not paused)
            with suppress(Empty):  # requests that are paused still count on the heartbeat
                commands += inbox.get(
                    timeout=GATE_POLL_SECONDS if polls else self._heartbeat_seconds if paused else None
                )
        while not inbox.empty():
            commands += inbox.get()
        return commands

    def _handle_input(self, command: Command) -> None:
        match command:
            case EngineRequest():
                self._intermission.deferred[command.id] = command
                self._admit()
            case Abort(request_id):
                if self._intermission.deferred.pop(request_id, None) or self._gate.drop(request_id):
                    self._refusals.append(RequestOutput(request_id, [], finish=ABORTED))
                self._scheduler.abort(request_id, ABORTED)
            case StatsRequest(call_id, "load"):
                self._replies.append(ControlResponse(call_id, True, self._load()))
            case StatsRequest(call_id, "metrics"):
                self._replies.append(ControlResponse(call_id, True, self._load(), self._expert_load()))
            case StatsRequest(call_id, "flush_cache"):
                self._drain()  # a step in flight may be the last that a finished request waits for
                paused = self._intermission.paused
                if idle := not self._scheduler.running if paused else self._scheduler.idle and not self._gate:
                    self._scheduler.flush()
                    self._gate.flush()
                self._replies.append(ControlResponse(call_id, idle, self._load()))
            case ControlRequest():
                self._drain()
                self.control_requests.start(command)
            case Stop():
                self._stopped = True

    def _load(self) -> SchedulerStats:
        load = self._scheduler.load()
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
                self._refusals.append(RequestOutput(submit.id, [], finish=outcome))
                continue
            request = self._schedule(submit)
            if outcome is not None:
                self._constraints.add(request, outcome)

    def _schedule(self, submit: EngineRequest) -> Request:
        self._requests.add(request := Request(submit))
        self._scheduler.add(request, submit.dp_rank)
        return request

    def _sample(self) -> None:
        """The oldest step that has not been. The one before it must have retired."""
        plans = self._unsampled.popleft()
        self._scheduler.sampling(plans)
        for attn_dp_rank in reversed(range(len(plans))):
            if (plan := plans[attn_dp_rank]).requests:
                pending = self._runners[attn_dp_rank].sample(plan.step, self._constraints.masks(attn_dp_rank, plan))
                self._inflight_steps.append(InflightStep(attn_dp_rank, plan, pending))

    def _process_outputs(self) -> None:
        if not self._inflight_steps:
            return
        tokens = 0
        while self._inflight_steps:
            attn_dp_rank, plan, pending = self._inflight_steps.pop()
            result = pending.wait()
            self._scheduler.update_from_output(attn_dp_rank, plan, result)
            self._constraints.advance(plan, result)
            tokens += sum(map(len, result.tokens))
        self._meter.count_step(tokens)
        if self._meter.line_due:
            self._meter.log(self._load())
        self.after_step()

    def _drain(self) -> None:
        self._process_outputs()
        while self._unsampled:
            self._sample()
            self._process_outputs()

    def _beat(self) -> None:
        if time.monotonic() - self._last_report >= self._heartbeat_seconds:
            self._report()

    def _report(self) -> None:
        outputs = self._refusals + self._scheduler.take_outputs()
        engine_state = self._intermission.engine_state
        if (
            engine_state.weight_version != self._standing.weight_version
        ):  # tokens count for the version they arrive under
            outputs += [request.report() for request in self._requests if request.unreported]
        self._constraints.forget(outputs)
        self._gate.forget(output.id for output in outputs if output.finish)
        for request_id, result, refusal in self.control_requests.finished() if self.control_requests else ():
            self._replies.append(
                ControlResponse(request_id, refusal is None, self._load(), result=result, refusal=refusal)
            )
        now = time.monotonic()
        seats = self._scheduler.running if self._scheduler.waiting else None
        changed = seats != self._seats or engine_state != self._standing
        if outputs or self._replies or changed or now - self._last_report >= self._heartbeat_seconds:
            self._send(EngineOutputs(outputs, self._replies, seats, engine_state if changed else None))
            self._standing = engine_state
            self._seats = seats
            self._refusals = []
            self._replies = []
            self._last_report = now
