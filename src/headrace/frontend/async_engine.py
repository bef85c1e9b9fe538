"""The engine as a coroutine sees it. All of this runs on one event loop."""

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
    engine: EngineInfo  # these two exist once `started` has returned
    input_processor: InputProcessor

    def __init__(self, flags: Flags, text: ModelText, send: Callable[[Sequence[Command]], None]) -> None:
        self.flags = flags
        self.text = text
        self.model_name = flags.served_model_name or flags.model_path
        self.model_path = flags.model_path  # these four follow the updates of weights
        self.weight_version = flags.weight_version
        self.weights_loaded_at = time.monotonic()
        self.weights_are_updated = False
        self.ready = False
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self.totals = Metrics()
        self.adapters = LoRARegistry(flags, self.order)
        self._keepers: list[Metrics | RequestLogger] = (
            [self.totals] if flags.enable_metrics else []
        )  # of each request's record
        if flags.log_requests:
            self._keepers.append(RequestLogger(text, flags.log_requests_level))
        self._send = send
        self._first_word = asyncio.Event()
        self._active: dict[int, tuple[RequestState, OutputCollector]] = {}
        self._calls: dict[int, asyncio.Future[ControlResponse]] = {}
        self._seats = 0  # how many requests the engine can run now; any more are queued
        self.paused = False
        self._parting: str | None = None  # why no trainer can end a halt any more
        self._probing = asyncio.Lock()
        self._call_ids = count()
        self._last_heard = time.monotonic()
        self._watchdog: asyncio.TimerHandle | None = None

    async def started(self) -> None:
        if self.text.start.takes_media:  # while the engine loads
            await asyncio.to_thread(self.text.open_processor)
        await self._first_word.wait()
        if self.failure is not None:
            raise StartupError(self.failure)
        if not self.flags.skip_server_warmup:
            await self._probe()
        self.ready = True

    def deliver(self, event: Event) -> None:
        """Takes a message from the engine."""
        self._last_heard = time.monotonic()
        match event:
            case EngineOutputs():
                self._update(event)
            case EngineInfo():
                self.engine = event
                self._seats = event.max_running_requests
                self.text.bound_by_context(event.context_length)
                self.adapters.paths = event.adapters
                self.input_processor = InputProcessor(self.flags, self.text, event, self.adapters)
                self._first_word.set()
            case EngineDead(message):
                self.fail(message)

    def fail(self, message: str) -> None:
        """The engine is gone. Everyone who waits is told, and so is everyone who comes later."""
        if self.failure is not None:
            return
        self.failure = message
        for _, generation in self._active.values():
            generation.fail(EngineError(message))
        for call in self._calls.values():
            if not call.done():
                call.set_exception(EngineError(message))
        self._active.clear()
        if hasattr(self, "validator"):
            self.input_processor.schemas.close()
        self._first_word.set()
        self.failed.set()

    def drain(self, message: str) -> None:
        """From now on, requests that would wait for a trainer fail. The others run to their end."""
        self._parting = message
        self._end_paused()

    @contextmanager
    def generate(self, jobs: Sequence[ChildRequest]) -> Iterator[OutputCollector]:
        """Leaving the block, for whatever reason, aborts what is unfinished and so frees its pages."""
        if len(self._active) + len(jobs) > self._seats + self.flags.max_queued_requests:
            raise RequestError("The request queue is full.", 503)
        tokenizer = self.text.tokenizer("text") if self.text.has_tokenizer and not self.text.pooling else None
        generation = OutputCollector([RequestState(index, job, tokenizer) for index, job in enumerate(jobs)])
        self._ask([job.submit for job in jobs])
        self._active.update((each.submit.id, (each, generation)) for each in generation.completions)
        records = [(keeper, each) for keeper in self._keepers for each in generation.completions if keeper.wants(each)]
        try:
            for keeper, completion in records:
                keeper.begin(completion)
            yield generation
        finally:
            self._drop([job.submit.id for job in jobs])
            for keeper, completion in records:
                keeper.end(completion)

    async def complete(self, jobs: Sequence[ChildRequest]) -> list[RequestState]:
        with self.generate(jobs) as generation:
            async for _ in generation.updates():
                pass
        return generation.completions

    def abort(self, rid_prefix: str, abort_all: bool) -> None:
        """The requests end with what they have so far."""
        if abort_all or rid_prefix:
            prefix = "" if abort_all else rid_prefix
            self._send([Abort(key) for key, (each, _) in self._active.items() if each.rid.startswith(prefix)])

    async def flush_cache(self, timeout: float = 0.0) -> bool:
        """Fails if requests are still running after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        async with self._probing:  # a health check is no reason to refuse
            pass
        while not (await self._call("flush_cache")).ok:
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
        return True

    async def order(self, order: ControlCall) -> Any:
        """Has the engine carry it out between two steps. Returns its result, or raises its refusal."""
        async with self._probing:  # or a pause would catch a probe, and health would wait with it
            pass
        reply = await self._reply_to(ControlRequest(next(self._call_ids), order))
        if reply.refusal is not None:
            raise RequestError(reply.refusal)
        if isinstance(order, UpdateWeights):
            self.weights_loaded_at, self.weights_are_updated = time.monotonic(), True
        return reply.result

    async def check_health(self) -> None:
        """Raises unless the engine advances. A busy one is under the watchdog's eye, and an idle one is probed."""
        async with self._probing:
            if not (self._active or self._calls):
                await (self.load() if self.paused else self._probe())

    async def load(self) -> SchedulerStats:
        return (await self._call("load")).load

    async def loads(self) -> dict[int, SchedulerStats]:
        """Of each replica that lives, by its first `dp_rank`."""
        return self.loads_in(await self._call("load"))

    def loads_in(self, reply: ControlResponse) -> dict[int, SchedulerStats]:
        by_replica = reply.result or {0: reply.load}  # only a dispatcher gives a call a result
        return {replica * self.flags.attn_dp_size: load for replica, load in by_replica.items()}

    async def measure(self) -> ControlResponse:
        """The load, with that of the experts."""
        return await self._call("metrics")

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

    def _update(self, report: EngineOutputs) -> None:
        self._seats = self.engine.max_running_requests if report.seats is None else report.seats
        for output in report.outputs:
            if (entry := self._active.get(output.id)) is None:
                continue  # its client has left, or a stop string has ended it
            completion, generation = entry
            if output.tokens or not completion.token_ids:
                completion.weight_version = self.weight_version
            completion.update(output)
            if self.flags.enable_metrics:
                self.totals.hear(completion, output)
            generation.notify(completion)
            if output.finish is not None:
                del self._active[output.id]
            elif completion.finish is not None:
                self._drop([output.id])
        if engine_state := report.engine_state:
            self.paused = engine_state.paused
            if engine_state.weight_version is not None:
                self.weight_version = engine_state.weight_version
        for reply in report.replies:
            if (call := self._calls.get(reply.id)) and not call.done():
                call.set_result(reply)
        self._end_paused()

    def _end_paused(self) -> None:
        if self.paused and self._parting is not None:
            for _, generation in self._active.values():
                generation.fail(EngineError(self._parting))
            self._drop(list(self._active))

    def _drop(self, keys: list[int]) -> None:
        if aborts := [Abort(key) for key in keys if self._active.pop(key, None)]:
            self._send(aborts)

    async def _probe(self) -> None:
        sampling = SamplingFields(max_new_tokens=1, temperature=0, sampling_seed=0)  # it takes no seed from others
        request = GenerationRequest([0], sampling, "probe", measured=False, logged=False)
        jobs = (
            [self.input_processor.pooling_job(request, [0])]
            if self.text.pooling
            else self.input_processor.jobs([request])
        )
        await self.complete(jobs)

    async def _call(self, method: Method) -> ControlResponse:
        return await self._reply_to(StatsRequest(next(self._call_ids), method))

    async def _reply_to(self, command: StatsRequest | ControlRequest) -> ControlResponse:
        self._ask([command])
        self._calls[command.id] = asyncio.get_running_loop().create_future()
        try:
            return await self._calls[command.id]
        finally:
            del self._calls[command.id]

    def _ask(self, commands: Sequence[Command]) -> None:
        """Sends commands that the engine must answer."""
        if self.failure is not None:
            raise EngineError(self.failure)
        if not (self._active or self._calls):
            self._last_heard = time.monotonic()  # it has had no reason to speak
        self._send(commands)
        if self._watchdog is None:
            self._watchdog = asyncio.get_running_loop().call_later(self.flags.watchdog_timeout, self._watch)

    def _watch(self) -> None:
        self._watchdog = None
        if not (self._active or self._calls):
            return
        timeout = self.flags.watchdog_timeout
        if (remaining := self._last_heard + timeout - time.monotonic()) > 0:
            self._watchdog = asyncio.get_running_loop().call_later(remaining, self._watch)
        else:
            self.fail(f"The engine hangs: no step has finished in {timeout:g} seconds (--watchdog-timeout).")
