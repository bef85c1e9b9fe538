"""AsyncEngine, the asyncio client of the engine core. All of it runs on one event loop."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from headrace.config.server_args import Flags
from headrace.contract.messages import Abort, Command, EngineDead, EngineInfo, EngineOutputs, Event
from headrace.errors import EngineError, RequestError, StartupError
from headrace.frontend.control import ControlClient
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.lora_registry import LoRARegistry
from headrace.frontend.output_collector import OutputCollector
from headrace.frontend.output_processor import RequestState
from headrace.frontend.protocol.fields import SamplingFields
from headrace.frontend.request import ChildRequest, GenerationRequest
from headrace.frontend.request_logger import RequestLogger
from headrace.frontend.stats import Metrics
from headrace.frontend.tokenizer_bundle import TokenizerBundle
from headrace.frontend.watchdog import Watchdog


class AsyncEngine:
    """Sends requests to the engine and routes its outputs back, like vLLM's AsyncLLM or SGLang's TokenizerManager."""

    engine: EngineInfo  # these two exist once `started` has returned
    input_processor: InputProcessor

    def __init__(self, flags: Flags, bundle: TokenizerBundle, send: Callable[[Sequence[Command]], None]) -> None:
        self.flags = flags
        self.bundle = bundle
        self.model_name = flags.served_model_name or flags.model_path
        self.weight_version = flags.weight_version
        self.paused = False
        self.ready = False
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self.metrics = Metrics()
        self.control = ControlClient(flags, self._send_and_watch, abort_all=lambda: self.abort("", abort_all=True))
        self.adapters = LoRARegistry(flags, self.control)
        self._loggers: list[Metrics | RequestLogger] = [self.metrics] if flags.enable_metrics else []
        if flags.log_requests:
            self._loggers.append(RequestLogger(bundle, flags.log_requests_level))
        self._send = send
        self._startup_done = asyncio.Event()
        self._active: dict[int, tuple[RequestState, OutputCollector]] = {}
        self._max_running = 0  # how many requests the engine can run now; any more are queued
        self._drain_message: str | None = None  # set at shutdown, when no trainer can end a pause
        self._watchdog = Watchdog(flags.watchdog_timeout, self.is_busy, self.fail)

    async def started(self) -> None:
        if self.bundle.engine_config.takes_media:  # while the engine loads
            await asyncio.to_thread(self.bundle.open_processor)
        await self._startup_done.wait()
        if self.failure is not None:
            raise StartupError(self.failure)
        if not self.flags.skip_server_warmup:
            await self.probe()
        self.ready = True

    def deliver(self, event: Event) -> None:
        """Handles one message from the engine."""
        self._watchdog.last_heard = time.monotonic()
        match event:
            case EngineOutputs():
                self._process_outputs(event)
            case EngineInfo():
                self.engine = event
                self._max_running = event.max_running_requests
                self.bundle.bound_by_context(event.context_length)
                self.adapters.paths = event.adapters
                self.input_processor = InputProcessor(self.flags, self.bundle, event, self.adapters)
                self._startup_done.set()
            case EngineDead(message):
                self.fail(message)

    def fail(self, message: str) -> None:
        """Marks the engine dead, which fails all current and future requests."""
        if self.failure is not None:
            return
        self.failure = message
        for _, collector in self._active.values():
            collector.fail(EngineError(message))
        self.control.fail(message)
        self._active.clear()
        if hasattr(self, "input_processor"):
            self.input_processor.schemas.close()
        self._startup_done.set()
        self.failed.set()

    def drain(self, message: str) -> None:
        """From now on, requests fail if the engine is paused. Otherwise they run to their end."""
        self._drain_message = message
        self._fail_paused_if_draining()

    @contextmanager
    def generate(self, children: Sequence[ChildRequest]) -> Iterator[OutputCollector]:
        """Submits the requests. Leaving the block, for any reason, aborts the unfinished ones and frees their pages."""
        if len(self._active) + len(children) > self._max_running + self.flags.max_queued_requests:
            raise RequestError("The request queue is full.", 503)
        tokenizer = self.bundle.tokenizer("text") if self.bundle.has_tokenizer and not self.bundle.pooling else None
        collector = OutputCollector([RequestState(index, child, tokenizer) for index, child in enumerate(children)])
        self._send_and_watch([child.engine_request for child in children])
        self._active.update((each.engine_request.id, (each, collector)) for each in collector.completions)
        records = [(logger, each) for logger in self._loggers for each in collector.completions if logger.wants(each)]
        try:
            for logger, completion in records:
                logger.begin(completion)
            yield collector
        finally:
            self._drop([child.engine_request.id for child in children])
            for logger, completion in records:
                logger.end(completion)

    async def complete(self, children: Sequence[ChildRequest]) -> list[RequestState]:
        with self.generate(children) as collector:
            async for _ in collector.updates():
                pass
        return collector.completions

    def abort(self, rid_prefix: str, abort_all: bool) -> None:
        """Aborted requests finish with the output that they have so far."""
        if abort_all or rid_prefix:
            prefix = "" if abort_all else rid_prefix
            self._send([Abort(key) for key, (each, _) in self._active.items() if each.rid.startswith(prefix)])

    async def probe(self) -> None:
        """Runs a request of one token."""
        # With a seed of its own, the probe does not advance the RNG that seeds other requests.
        sampling = SamplingFields(max_new_tokens=1, temperature=0, sampling_seed=0)
        request = GenerationRequest(prompt=[0], sampling=sampling, prompt_field="probe", measured=False, logged=False)
        if self.bundle.pooling:
            children = [self.input_processor.process_pooling_input(request, [0])]
        else:
            children = self.input_processor.process_inputs([request])
        await self.complete(children)

    def is_busy(self) -> bool:
        """Whether the engine owes an output or a response."""
        return bool(self._active or self.control.pending)

    def _process_outputs(self, outputs: EngineOutputs) -> None:
        self._max_running = self.engine.max_running_requests if outputs.num_running is None else outputs.num_running
        for output in outputs.outputs:
            if (entry := self._active.get(output.id)) is None:
                continue  # its client has left, or a stop string has ended it
            completion, collector = entry
            if output.tokens or not completion.token_ids:
                completion.weight_version = self.weight_version
            completion.update(output)
            if self.flags.enable_metrics:
                self.metrics.record_output(completion, output)
            collector.notify(completion)
            if output.finish is not None:
                del self._active[output.id]
            elif completion.finish is not None:
                self._drop([output.id])
        if engine_state := outputs.engine_state:
            self.paused = engine_state.paused
            if engine_state.weight_version is not None:
                self.weight_version = engine_state.weight_version
        for reply in outputs.replies:
            self.control.deliver(reply)
        self._fail_paused_if_draining()

    def _fail_paused_if_draining(self) -> None:
        if self.paused and self._drain_message is not None:
            for _, collector in self._active.values():
                collector.fail(EngineError(self._drain_message))
            self._drop(list(self._active))

    def _drop(self, keys: list[int]) -> None:
        if aborts := [Abort(key) for key in keys if self._active.pop(key, None)]:
            self._send(aborts)

    def _send_and_watch(self, commands: Sequence[Command]) -> None:
        """Sends commands that the engine must answer, and arms the watchdog."""
        if self.failure is not None:
            raise EngineError(self.failure)
        self._watchdog.arm()
        self._send(commands)
