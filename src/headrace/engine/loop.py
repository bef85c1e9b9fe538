"""The engine loop, with overlap scheduling.

    schedule(n+1) → forward(n+1) → update_from_output(n) → masks(n+1) → sample(n+1)

Processing step n's outputs and building step n+1's grammar bitmasks overlap with step n+1's forward pass. A pipeline
of p stages is filled first, so there the forward pass is that of step n+p.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from headrace.contract.control import FlushCache, GetExpertLoad, GetLoad, WeightUpdater
from headrace.contract.messages import (
    TOKEN_BYTES,
    Abort,
    Command,
    ControlRequest,
    EngineOutputs,
    EngineRequest,
    EngineState,
    Finish,
    RequestOutput,
    Stop,
)
from headrace.contract.stats import SchedulerStats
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

POLL_SECONDS = 0.002
ABORTED = Finish("abort", "Aborted")


class InflightStep(NamedTuple):
    attn_dp_rank: int
    batch: ScheduledBatch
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
        stats_logger: StatsLogger | None = None,
    ) -> None:
        self.control_requests = ControlDispatcher()
        self.after_step: Callable[[], None] = lambda: None
        self._scheduler = scheduler
        self._runners = runners
        self._requests: WeakSet[Request] = WeakSet()
        self._pending = PendingRequests(grammars, encoder, kv_connector, most_encoded=2 * scheduler.slots)
        self._pause_controller = PauseController(scheduler, self._pending, updater, self._requests, self._heartbeat)
        self.control_requests.handlers |= {
            GetLoad: lambda _: {0: self._load()},
            GetExpertLoad: self._expert_load,
            FlushCache: self._flush_cache,
            **self._pause_controller.handlers,
        }
        self._kv_connector = kv_connector
        if kv_connector is not None:
            kv_connector.weights = self._pause_controller.weights
        self._engine_state = EngineState()
        self._stats_logger = stats_logger or StatsLogger()
        self._send = send
        self._overlap = overlap
        self._heartbeat_seconds = heartbeat_seconds
        self._unsampled: deque[list[ScheduledBatch]] = deque()  # forwarded, and not yet sampled
        self._inflight_steps: list[InflightStep] = []
        self._grammar_states = GrammarStates(scheduler, [MaskBuilder(runner.mask_space) for runner in runners])
        self._rejected: list[RequestOutput] = []  # of requests that never reached the scheduler
        self._last_sent = time.monotonic()
        self._num_running: int | None = None
        self._stopped = False

    def run(self, inbox: SimpleQueue[Sequence[Command]]) -> None:
        try:
            while not self._stopped:
                self.step(self._receive(inbox))
        finally:
            self._pending.close()

    def step(self, commands: Sequence[Command] = ()) -> None:
        for command in commands:
            self._handle_input(command)
        self._pause_controller.run_tasks()
        self._admit()
        if self._kv_connector:
            self._kv_connector.advance()
        batches = []
        if not self._pause_controller.paused:
            self._admit_pending()
            batches = self._scheduler.schedule()
            self._scheduler.move_pages()
        if batches:
            self._unsampled.append(batches)
            # Rank 0 goes last: it runs in this process, and may block on the others.
            for attn_dp_rank in reversed(range(len(batches))):
                self._runners[attn_dp_rank].forward(batches[attn_dp_rank].step)
        self._process_outputs()
        self._send_outputs()  # now, so that a front end in this process works while masks are built, which needs no GIL
        if self._unsampled and self._scheduler.needs_preemption:  # preempting needs an idle device
            self._drain()
            self._send_outputs()
        elif self._unsampled and (len(self._unsampled) == self._scheduler.stages or not batches):
            self._sample()
            # Running ahead gains nothing if the result is already there.
            if not self._overlap or all(inflight.result.ready() for inflight in self._inflight_steps):
                self._process_outputs()
                self._send_outputs()

    def _receive(self, inbox: SimpleQueue[Sequence[Command]]) -> list[Command]:
        """Returns all commands that have arrived. Blocks if there is nothing else to do."""
        commands: list[Command] = []
        paused = self._pause_controller.paused
        if paused or self._scheduler.idle:
            self._stats_logger.mark_idle()
            timeout = None
            if self.control_requests or self._kv_connector or (self._pending and not paused):
                timeout = POLL_SECONDS
            elif paused:  # the front end's watchdog still expects heartbeats
                timeout = self._heartbeat_seconds
            with suppress(Empty):
                commands += inbox.get(timeout=timeout)
        while not inbox.empty():
            commands += inbox.get()
        return commands

    def _handle_input(self, command: Command) -> None:
        match command:
            case EngineRequest():
                self._pause_controller.deferred[command.id] = command
                self._admit()
            case Abort(request_id):
                if self._pause_controller.deferred.pop(request_id, None) or self._pending.drop(request_id):
                    self._rejected.append(RequestOutput(request_id, [], finish=ABORTED))
                self._scheduler.abort(request_id, ABORTED)
            case ControlRequest():
                if not command.call.read_only:
                    self._drain()
                self.control_requests.start(command)
            case Stop():
                self._stopped = True

    def _load(self) -> SchedulerStats:
        load = self._scheduler.load()
        held = [*(each.request for each in self._pending), *self._pause_controller.deferred.values()]
        return replace(
            load,
            waiting=load.waiting + len(held),
            waiting_tokens=load.waiting_tokens + sum(len(each.packed_prompt) for each in held) // TOKEN_BYTES,
            compiling=self._pending.compiling,
            throughput=self._stats_logger.throughput,
        )

    def _expert_load(self, call: GetExpertLoad) -> dict[int, list[int]]:
        return call.merge({rank: runner.expert_load() for rank, runner in enumerate(self._runners)})

    def _flush_cache(self, _: FlushCache) -> bool:
        if self._pause_controller.paused:
            idle = not self._scheduler.running
        else:
            idle = self._scheduler.idle and not self._pending
        if idle:
            self._scheduler.flush()
            self._pending.flush()
        return idle

    def _admit(self) -> None:
        self._rejected += self._pause_controller.refuse()
        for engine_request in self._pause_controller.admit():
            if engine_request.constraint is None and engine_request.bootstrap is None and not engine_request.media:
                self._add_request(engine_request)
            else:
                self._pending.hold(engine_request)

    def _admit_pending(self) -> None:
        for engine_request, outcome in self._pending.release():
            if isinstance(outcome, Finish):
                self._rejected.append(RequestOutput(engine_request.id, [], finish=outcome))
                continue
            request = self._add_request(engine_request)
            if outcome is not None:
                self._grammar_states.add(request, outcome)

    def _add_request(self, engine_request: EngineRequest) -> Request:
        self._requests.add(request := Request(engine_request))
        self._scheduler.add(request, engine_request.dp_rank)
        return request

    def _sample(self) -> None:
        """Samples the oldest unsampled step. The outputs of the step before it must have been processed."""
        batches = self._unsampled.popleft()
        self._scheduler.sampling(batches)
        for attn_dp_rank in reversed(range(len(batches))):
            if (batch := batches[attn_dp_rank]).requests:
                pending = self._runners[attn_dp_rank].sample(
                    batch.step, self._grammar_states.masks(attn_dp_rank, batch)
                )
                self._inflight_steps.append(InflightStep(attn_dp_rank, batch, pending))

    def _process_outputs(self) -> None:
        if not self._inflight_steps:
            return
        tokens = 0
        while self._inflight_steps:
            attn_dp_rank, batch, pending = self._inflight_steps.pop()
            result = pending.wait()
            self._scheduler.update_from_output(attn_dp_rank, batch, result)
            self._grammar_states.advance(batch, result)
            tokens += sum(map(len, result.tokens))
        self._stats_logger.count_step(tokens)
        if self._stats_logger.line_due:
            self._stats_logger.log(self._load())
        self.after_step()

    def _drain(self) -> None:
        self._process_outputs()
        while self._unsampled:
            self._sample()
            self._process_outputs()

    def _heartbeat(self) -> None:
        if time.monotonic() - self._last_sent >= self._heartbeat_seconds:
            self._send_outputs()

    def _send_outputs(self) -> None:
        outputs = self._rejected + self._scheduler.take_outputs()
        engine_state = self._pause_controller.engine_state
        # The front end labels tokens with the weight version under which they arrive, so send the old ones now.
        if engine_state.weight_version != self._engine_state.weight_version:
            outputs += [request.report() for request in self._requests if request.unreported]
        self._grammar_states.forget(outputs)
        self._pending.forget(output.id for output in outputs if output.finish)
        replies = list(self.control_requests.finished()) if self.control_requests else []
        now = time.monotonic()
        num_running = self._scheduler.running if self._scheduler.waiting else None
        changed = num_running != self._num_running or engine_state != self._engine_state
        if outputs or replies or changed or now - self._last_sent >= self._heartbeat_seconds:
            self._send(EngineOutputs(outputs, replies, num_running, engine_state if changed else None))
            self._engine_state = engine_state
            self._num_running = num_running
            self._rejected = []
            self._last_sent = now
