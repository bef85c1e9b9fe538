"""ControlClient: the front end's side of control calls, with the table of those that are pending."""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, cast

from msgspec.structs import replace

from headrace.config.server_args import Flags
from headrace.contract.control import (
    ControlCall,
    FlushCache,
    GetLoad,
    PauseGeneration,
    Result,
    UpdateFromDisk,
    UpdateVersion,
    UpdateWeights,
)
from headrace.contract.messages import Command, ControlRequest, ControlResponse
from headrace.contract.stats import SchedulerStats
from headrace.errors import EngineError, RequestError

FLUSH_RETRY_SECONDS = 0.05


class ControlClient:
    def __init__(self, flags: Flags, send: Callable[[Sequence[Command]], None], abort_all: Callable[[], None]) -> None:
        self.pending: dict[int, asyncio.Future[ControlResponse]] = {}
        # Held during a health probe, which a pause would block, and which a flush would count as a running request.
        self.probe_lock = asyncio.Lock()
        self.model_path = flags.model_path  # weight updates change these three
        self.weights_loaded_at = time.monotonic()
        self.weights_are_updated = False
        self._flags = flags
        self._send = send
        self._abort_all = abort_all
        self._ids = count()

    async def run(self, call: ControlCall[Result]) -> Result:
        """Returns the call's result, or raises `RequestError`. Only a call with work in the front end needs a case."""
        result: Any
        match call:
            case FlushCache():
                deadline = time.monotonic() + call.timeout
                while not (result := await self._ask(call)) and time.monotonic() < deadline:
                    await asyncio.sleep(FLUSH_RETRY_SECONDS)
            case PauseGeneration(mode="abort"):
                result = await self._ask(call)
                self._abort_all()  # second, so that none can slip in between
                await self._ask(GetLoad())  # its response follows the aborted requests' outputs
            case UpdateVersion(abort_all_requests=True):
                self._abort_all()
                result = await self._ask(call)
            case UpdateWeights():
                result = await self._update_weights(call)
            case _:
                result = await self._ask(call)
        return cast(Result, result)

    async def loads(self) -> dict[int, SchedulerStats]:
        """The scheduler stats of each live replica, by its first `dp_rank`."""
        return {replica * self._flags.attn_dp_size: load for replica, load in (await self.run(GetLoad())).items()}

    def deliver(self, response: ControlResponse) -> None:
        if (future := self.pending.get(response.id)) and not future.done():
            future.set_result(response)

    def fail(self, message: str) -> None:
        for future in self.pending.values():
            if not future.done():
                future.set_exception(EngineError(message))

    async def _update_weights(self, call: UpdateWeights) -> int:
        if call.abort_all_requests:
            self._abort_all()
        if self._flags.kv_cache_dtype == "fp8_e4m3":  # new scales would misread old pages
            call = replace(call, flush_cache=True)
        num_paused = await self._ask(call)
        self.weights_loaded_at, self.weights_are_updated = time.monotonic(), True
        if isinstance(call, UpdateFromDisk):
            self.model_path = call.model_path
        return num_paused

    async def _ask(self, call: ControlCall[Result]) -> Result:
        if not call.read_only:
            async with self.probe_lock:
                pass
        request = ControlRequest(next(self._ids), call)
        self._send([request])
        self.pending[request.id] = asyncio.get_running_loop().create_future()
        try:
            response = await self.pending[request.id]
        finally:
            del self.pending[request.id]
        if response.error is not None:
            raise RequestError(response.error)
        return call.read_result(response.result)
