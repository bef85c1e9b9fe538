"""The engine loop, with overlap scheduling.

    schedule(n+1) → forward(n+1) → update_from_output(n) → masks(n+1) → sample(n+1)

Processing step n's outputs and building step n+1's grammar bitmasks overlap with step n+1's forward pass. A pipeline
of p stages is filled first, so there the forward pass is that of step n+p.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from headrace.contract.control import FlushCache, GetExpertLoad, GetLoad, WeightUpdater
from headrace.contract.messages import (
    Abort,
    Command,
    ControlRequest,
    EngineOutputs,
    EngineRequest,
    EngineState,
    Finish,
    Stop,
)
from headrace.contract.stats import SchedulerStats
from headrace.contract.step import PendingResult, Runner
from headrace.engine.control import ControlDispatcher, Handler
from headrace.engine.disaggregation.base import KVConnector
from headrace.engine.grammars import GrammarStates
from headrace.engine.mm_encoder import MultiModalEncoderThread
from headrace.engine.pause import PauseController
from headrace.engine.pending import PendingRequests
from headrace.engine.stats import StatsLogger
from headrace.engine.weight_version import WeightVersion
from headrace.grammar import GrammarCompiler, MaskBuilder
from headrace.scheduler import Request, RequestStatus, ScheduledBatch, SchedulerInterface

POLL_SECONDS = 0.002
ABORTED = Finish("abort", "Aborted")


class EngineLoop:
    def __init__(
        self,
        scheduler: SchedulerInterface,
        runner: Runner,
        grammars: GrammarCompiler,
        send: Callable[[EngineOutputs], None],
        *,
        overlap: bool = True,
        heartbeat_seconds: float = 1.0,
        encoder: MultiModalEncoderThread | None = None,
        updater: WeightUpdater | None = None,
        kv_connector: KVConnector | None = None,
        weight_version: WeightVersion | None = None,
        stats_logger: StatsLogger | None = None,
        handlers: Mapping[type, Handler] | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`handlers` serve the control calls that need nothing of the loop. `kv_connector` shares `weight_version`."""
        self._scheduler = scheduler
        self._runner = runner
        self._send = send
        self._overlap = overlap
        self._heartbeat_seconds = heartbeat_seconds
        self._kv_connector = kv_connector
        self._stats_logger = stats_logger or StatsLogger()
        self._after_step = after_step
        self._requests = scheduler.requests
        self._pending = PendingRequests(
            self._requests, grammars, encoder, kv_connector, most_encoded=2 * scheduler.slots
        )
        self._grammar_states = GrammarStates(scheduler, MaskBuilder(runner.mask_space))
        self._pause_controller = PauseController(
            scheduler, self._pending, updater, weight_version or WeightVersion(), self._heartbeat
        )
        self._control_requests = ControlDispatcher(
            {
                GetLoad: lambda _: {0: self._load()},
                GetExpertLoad: lambda _: runner.expert_load(),
                FlushCache: self._flush_cache,
                **self._pause_controller.handlers,
                **(handlers or {}),
            }
        )

        self._in_flight: deque[ScheduledBatch] = deque()  # from `forward` until their outputs are processed
        self._result: PendingResult | None = None  # of the oldest, once it is sampled; no other is sampled before then
        self._last_scheduled = self._last_sampled = 0  # step ids

        self._sent_at = time.monotonic()
        self._sent_state = EngineState()
        self._sent_num_running: int | None = None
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
        if self._pause_controller.active:
            self._pause_controller.run_tasks()
            self._release_deferred()
        if self._kv_connector:
            self._kv_connector.advance()

        launched = not self._pause_controller.paused and self._schedule_and_forward()
        self._process_outputs()
        self._send_outputs()  # now, so that a front end in this process works while masks are built, which needs no GIL
        if not self._in_flight:
            return
        if self._scheduler.needs_preemption:  # preempting needs an idle device
            self._drain()
            self._send_outputs()
        elif len(self._in_flight) == self._scheduler.pp_size or not launched:
            result = self._sample()
            if not self._overlap or result.ready():  # running ahead gains nothing if the result is already there
                self._process_outputs()
                self._send_outputs()

    def _schedule_and_forward(self) -> bool:
        """Returns whether there was a step to run."""
        if self._pending:
            self._release_pending()
        batch = self._scheduler.schedule(self._last_scheduled + 1, self._last_sampled)
        if batch is None:
            return False
        self._last_scheduled = batch.step.id
        self._in_flight.append(batch)
        self._runner.forward(batch.step)
        return True

    def _sample(self) -> PendingResult:
        """Samples the oldest step in flight."""
        batch = self._in_flight[0]
        self._last_sampled = batch.step.id
        self._result = self._runner.sample(batch.step, self._grammar_states.masks(batch))
        return self._result

    def _process_outputs(self) -> None:
        """Waits for the step that has been sampled, if there is one, and applies its result."""
        if self._result is None:
            return
        batch, result = self._in_flight.popleft(), self._result.wait()
        self._result = None
        self._scheduler.update_from_output(batch, result)
        self._grammar_states.advance(batch, result)
        self._stats_logger.count_step(sum(map(len, result.tokens)))
        if self._stats_logger.line_due:
            self._stats_logger.log(self._load())
        self._after_step()

    def _drain(self) -> None:
        self._process_outputs()
        while self._in_flight:
            self._sample()
            self._process_outputs()

    def _receive(self, inbox: SimpleQueue[Sequence[Command]]) -> list[Command]:
        """Returns all commands that have arrived. Blocks if there is nothing else to do."""
        commands: list[Command] = []
        paused = self._pause_controller.paused
        if paused or self._scheduler.idle:
            self._stats_logger.mark_idle()
            timeout = None
            if self._control_requests or self._kv_connector or (self._pending and not paused):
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
                self._add_request(Request(command))
            case Abort(request_id):
                if request := self._requests.get(request_id):
                    self._abort(request)
            case ControlRequest():
                if not command.call.read_only:
                    self._drain()
                self._control_requests.start(command)
            case Stop():
                self._stopped = True

    def _add_request(self, request: Request) -> None:
        self._requests.add(request)
        if self._pause_controller.active:
            self._requests.set_status(request, RequestStatus.DEFERRED)
            self._release_deferred()
        else:
            self._accept(request)

    def _accept(self, request: Request) -> None:
        if request.constraint or request.media or request.bootstrap:
            self._pending.hold(request)
        else:
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        if error := self._scheduler.prepare(request):
            self._requests.finish(request, error)
        else:
            self._scheduler.add(request)

    def _release_deferred(self) -> None:
        for request in self._pause_controller.release():
            self._accept(request)

    def _release_pending(self) -> None:
        for request, matcher in self._pending.release():
            if matcher is not None:
                self._grammar_states.add(request, matcher)
            self._enqueue(request)

    def _abort(self, request: Request) -> None:
        match request.status:
            case RequestStatus.DEFERRED:
                self._requests.finish(request, ABORTED)
            case RequestStatus.PENDING:
                self._pending.abort(request, ABORTED)
            case _:
                self._scheduler.abort(request, ABORTED)

    def _load(self) -> SchedulerStats:
        load = self._scheduler.load()
        return replace(load, compiling=self._pending.compiling, throughput=self._stats_logger.throughput)

    def _flush_cache(self, _: FlushCache) -> bool:
        if self._pause_controller.paused:
            idle = not self._scheduler.num_running
        else:
            idle = self._scheduler.idle and not self._pending
        if idle:
            self._scheduler.flush()
            self._pending.flush()
        return idle

    def _heartbeat(self) -> None:
        if time.monotonic() - self._sent_at >= self._heartbeat_seconds:
            self._send_outputs()

    def _send_outputs(self) -> None:
        state = self._pause_controller.engine_state
        # The front end labels tokens with the weight version under which they arrive, so send the old ones now.
        if state.weight_version != self._sent_state.weight_version:
            for request in self._requests:
                if request.unreported:
                    self._requests.report(request)
        outputs = self._requests.take_outputs()
        for output in outputs:
            if output.finish is not None:
                self._grammar_states.forget(output.id)
                self._pending.forget(output.id)
        replies = list(self._control_requests.finished()) if self._control_requests else []
        num_running = self._scheduler.num_running if self._requests.num_queued else None
        changed = num_running != self._sent_num_running or state != self._sent_state
        now = time.monotonic()
        if outputs or replies or changed or now - self._sent_at >= self._heartbeat_seconds:
            self._send(
                EngineOutputs(
                    outputs=outputs, replies=replies, num_running=num_running, engine_state=state if changed else None
                )
            )
            self._sent_at, self._sent_state, self._sent_num_running = now, state, num_running
