"""AsyncEngine, the asyncio client of the engine core. All of it runs on one event loop."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import msgspec

from headrace.config.server_args import SECRETS, Flags
from headrace.contract.control import ControlCall, UpdateWeights
from headrace.contract.messages import (
    Abort,
    Command,
    ControlRequest,
    ControlResponse,
    EngineDead,
    EngineInfo,
    EngineOutputs,
    Event,
    Method,
    SchedulerStats,
    StatsRequest,
)
from headrace.errors import EngineError, RequestError, StartupError
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.lora_registry import LoRARegistry
from headrace.frontend.model_text import ModelText
from headrace.frontend.output_collector import OutputCollector
from headrace.frontend.output_processor import RequestState
from headrace.frontend.protocol.fields import SamplingFields
from headrace.frontend.request import ChildRequest, GenerationRequest
from headrace.frontend.request_logger import RequestLogger
from headrace.frontend.stats import Metrics
from headrace.version import __version__

FLUSH_RETRY_SECONDS = 0.05


class AsyncEngine:
    """Sends requests to the engine and routes its outputs back, like vLLM's AsyncLLM or SGLang's TokenizerManager."""

    engine: EngineInfo  # these two exist once `started` has returned
    input_processor: InputProcessor

    def __init__(self, flags: Flags, text: ModelText, send: Callable[[Sequence[Command]], None]) -> None:
        self.flags = flags
        self.text = text
        self.model_name = flags.served_model_name or flags.model_path
        self.model_path = flags.model_path  # weight updates change these four
        self.weight_version = flags.weight_version
        self.weights_loaded_at = time.monotonic()
        self.weights_are_updated = False
        self.ready = False
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self.metrics = Metrics()
        self.adapters = LoRARegistry(flags, self.control)
        self._loggers: list[Metrics | RequestLogger] = [self.metrics] if flags.enable_metrics else []
        if flags.log_requests:
            self._loggers.append(RequestLogger(text, flags.log_requests_level))
        self._send = send
        self._startup_done = asyncio.Event()
        self._active: dict[int, tuple[RequestState, OutputCollector]] = {}
        self._calls: dict[int, asyncio.Future[ControlResponse]] = {}
        self._max_running = 0  # how many requests the engine can run now; any more are queued
        self.paused = False
        self._drain_message: str | None = None  # set at shutdown, when no trainer can end a pause
        self._probe_lock = asyncio.Lock()
        self._call_ids = count()
        self._last_heard = time.monotonic()
        self._watchdog: asyncio.TimerHandle | None = None

    async def started(self) -> None:
        if self.text.start.takes_media:  # while the engine loads
            await asyncio.to_thread(self.text.open_processor)
        await self._startup_done.wait()
        if self.failure is not None:
            raise StartupError(self.failure)
        if not self.flags.skip_server_warmup:
            await self._probe()
        self.ready = True

    def deliver(self, event: Event) -> None:
        """Handles one message from the engine."""
        self._last_heard = time.monotonic()
        match event:
            case EngineOutputs():
                self._process_outputs(event)
            case EngineInfo():
                self.engine = event
                self._max_running = event.max_running_requests
                self.text.bound_by_context(event.context_length)
                self.adapters.paths = event.adapters
                self.input_processor = InputProcessor(self.flags, self.text, event, self.adapters)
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
        for call in self._calls.values():
            if not call.done():
                call.set_exception(EngineError(message))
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
        tokenizer = self.text.tokenizer("text") if self.text.has_tokenizer and not self.text.pooling else None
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

    async def flush_cache(self, timeout: float = 0.0) -> bool:
        """Returns False if requests are still running after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        async with self._probe_lock:  # wait out a health probe, which would count as a running request
            pass
        while not (await self._request_stats("flush_cache")).ok:
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
        return True

    async def control(self, call: ControlCall) -> Any:
        """Runs a control request in the engine, between two steps. Returns its result, or raises `RequestError`."""
        async with self._probe_lock:  # wait out a health probe, which a pause would otherwise block
            pass
        reply = await self._call_engine(ControlRequest(next(self._call_ids), call))
        if reply.error is not None:
            raise RequestError(reply.error)
        if isinstance(call, UpdateWeights):
            self.weights_loaded_at, self.weights_are_updated = time.monotonic(), True
        return reply.result

    async def check_health(self) -> None:
        """Raises unless the engine makes progress. The watchdog covers a busy engine, and an idle one is probed."""
        async with self._probe_lock:
            if not (self._active or self._calls):
                await (self.load() if self.paused else self._probe())

    async def load(self) -> SchedulerStats:
        return (await self._request_stats("load")).load

    async def loads(self) -> dict[int, SchedulerStats]:
        """The scheduler stats of each live replica, by its first `dp_rank`."""
        return self.loads_in(await self._request_stats("load"))

    def loads_in(self, reply: ControlResponse) -> dict[int, SchedulerStats]:
        by_replica = reply.result or {0: reply.load}  # only `DPController` sets `result`
        return {replica * self.flags.attn_dp_size: load for replica, load in by_replica.items()}

    async def measure(self) -> ControlResponse:
        """The scheduler stats, and the token count of each MoE expert."""
        return await self._request_stats("metrics")

    def model_info(self) -> dict[str, Any]:
        chat_format = self.text.chat().format if self.text.has_tokenizer and not self.text.pooling else None
        return {
            "model_path": self.model_path,
            "tokenizer_path": self.flags.tokenizer_path or self.flags.model_path,
            "served_model_name": self.model_name,
            "is_generation": self.text.pooling is None,
            "weight_version": self.weight_version,
            "preferred_sampling_params": self.flags.preferred_sampling_params or None,
            "model_type": self.text.config.get("model_type"),
            "architectures": self.text.config.get("architectures"),
            "has_image_understanding": self.text.takes("image"),
            "has_audio_understanding": self.text.takes("audio"),
            "reasoning_parser": chat_format and chat_format.reasoning_parser,
            "tool_call_parser": chat_format and chat_format.tool_call_parser,
        }

    async def server_info(self) -> dict[str, Any]:
        loads = await self.loads()
        return {
            **msgspec.structs.asdict(self.flags),
            **msgspec.structs.asdict(self.engine),
            **self.model_info(),
            **{name: getattr(self.flags, name) and "<redacted>" for name in SECRETS},
            "adapters": self.adapters.paths,
            "status": "ready",
            "version": __version__,
            "max_total_num_tokens": self.engine.max_total_tokens,
            "max_req_input_len": self.engine.context_length - 1,
            "internal_states": [{"dp_rank": rank, **msgspec.structs.asdict(load)} for rank, load in loads.items()],
        }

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
            if (call := self._calls.get(reply.id)) and not call.done():
                call.set_result(reply)
        self._fail_paused_if_draining()

    def _fail_paused_if_draining(self) -> None:
        if self.paused and self._drain_message is not None:
            for _, collector in self._active.values():
                collector.fail(EngineError(self._drain_message))
            self._drop(list(self._active))

    def _drop(self, keys: list[int]) -> None:
        if aborts := [Abort(key) for key in keys if self._active.pop(key, None)]:
            self._send(aborts)

    async def _probe(self) -> None:
        # With a seed of its own, the probe does not advance the RNG that seeds other requests.
        sampling = SamplingFields(max_new_tokens=1, temperature=0, sampling_seed=0)
        request = GenerationRequest([0], sampling, "probe", measured=False, logged=False)
        if self.text.pooling:
            children = [self.input_processor.process_pooling_input(request, [0])]
        else:
            children = self.input_processor.process_inputs([request])
        await self.complete(children)

    async def _request_stats(self, method: Method) -> ControlResponse:
        return await self._call_engine(StatsRequest(next(self._call_ids), method))

    async def _call_engine(self, command: StatsRequest | ControlRequest) -> ControlResponse:
        self._send_and_watch([command])
        self._calls[command.id] = asyncio.get_running_loop().create_future()
        try:
            return await self._calls[command.id]
        finally:
            del self._calls[command.id]

    def _send_and_watch(self, commands: Sequence[Command]) -> None:
        """Sends commands that the engine must answer, and arms the watchdog."""
        if self.failure is not None:
            raise EngineError(self.failure)
        if not (self._active or self._calls):
            self._last_heard = time.monotonic()  # the engine was idle, so its silence does not count
        self._send(commands)
        if self._watchdog is None:
            self._watchdog = asyncio.get_running_loop().call_later(self.flags.watchdog_timeout, self._check_watchdog)

    def _check_watchdog(self) -> None:
        self._watchdog = None
        if not (self._active or self._calls):
            return
        timeout = self.flags.watchdog_timeout
        if (remaining := self._last_heard + timeout - time.monotonic()) > 0:
            self._watchdog = asyncio.get_running_loop().call_later(remaining, self._check_watchdog)
        else:
            self.fail(f"The engine hangs: no step has finished in {timeout:g} seconds (--watchdog-timeout).")
