"""The data-parallel controller (--dp): presents several replicas as one engine. Runs on `AsyncEngine`'s event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from headrace.config.parallel import ParallelConfig
from headrace.config.server_args import Flags
from headrace.contract.control import GetLoad, InitGroup, ReleaseMemory
from headrace.contract.kv_transfer import Bootstrap
from headrace.contract.messages import (
    TOKEN_BYTES,
    Abort,
    Command,
    ControlRequest,
    ControlResponse,
    EngineDead,
    EngineInfo,
    EngineOutputs,
    EngineRequest,
    EngineState,
    Event,
    Finish,
    RequestOutput,
)
from headrace.router.dp_merge import merge_engine_infos, merge_responses
from headrace.router.policy import Balance, CacheAware

NOT_IDLE = "Memory cannot be released while a replica has requests. Wait, or pause with abort or retract."

logger = logging.getLogger(__name__)


class ReplicaLink(Protocol):
    """The connection to one engine core."""

    def send(self, commands: Sequence[Command]) -> None: ...

    def kill(self) -> None:
        """Kills it, without waiting."""


@dataclass(eq=False)
class Replica:
    index: int
    link: ReplicaLink
    engine_state: EngineState
    info: EngineInfo | None = None
    max_running: int = 0
    last_heard: float = 0.0
    # Its unfinished requests by id, each with its `EngineRequest` for as long as another replica could take it over.
    requests: dict[int, EngineRequest | None] = field(default_factory=dict)
    outbox: list[Command] = field(default_factory=list)


class PendingCall(NamedTuple):
    """A request broadcast to all replicas, awaiting their responses."""

    request: ControlRequest
    responses: dict[int, ControlResponse]  # by replica
    release: ControlRequest | None  # broadcast next, if `request` only asks whether all replicas are idle


class DPController:
    """A replica that dies or hangs is left out for good, and the others go on."""

    def __init__(self, flags: Flags, links: Sequence[ReplicaLink], deliver: Callable[[Event], None]) -> None:
        self._parallel = ParallelConfig.of(flags)
        self._timeout = flags.watchdog_timeout
        self._deliver = deliver
        self._state = EngineState(flags.weight_version)  # the version is the last that all have had
        self._alive = {index: Replica(index, link, self._state) for index, link in enumerate(links)}
        self._policy: CacheAware[Replica] = CacheAware(Balance())
        self._pending: dict[int, PendingCall] = {}
        self._outputs: list[RequestOutput] = []  # these two go with the next `EngineOutputs`
        self._responses: list[ControlResponse] = []
        self._started = False
        self._timer: asyncio.TimerHandle | None = None

    def send(self, commands: Sequence[Command]) -> None:
        """Takes the front end's commands."""
        replica_of: dict[Bootstrap, Replica | None] = {}  # a prompt's pages go to one replica, so all its samples must
        for command in commands if self._alive else ():
            match command:
                case EngineRequest(bootstrap=None):
                    self._dispatch(command, self._choose(command))
                case EngineRequest(bootstrap=Bootstrap() as bootstrap):
                    replica_of[bootstrap] = replica_of.get(bootstrap) or self._choose(command)
                    self._dispatch(command, replica_of[bootstrap])
                case Abort(request_id):
                    for replica in self._alive.values():
                        if request_id in replica.requests:
                            replica.requests[request_id] = None
                            self._enqueue(replica, command)
                case ControlRequest():
                    self._start_call(command)
        self._flush()
        if self._outputs or self._responses:  # not at once, since the front end has yet to register these requests
            asyncio.get_running_loop().call_soon(self._send_outputs)

    def receive(self, index: int, event: Event) -> None:
        """Takes a message from a replica."""
        if (replica := self._alive.get(index)) is None:
            return
        replica.last_heard = time.monotonic()
        match event:
            case EngineOutputs():
                self._update(replica, event)
            case EngineInfo():
                replica.info, replica.max_running = event, event.max_running_requests
                if len(infos := [each.info for each in self._alive.values() if each.info]) == len(self._alive):
                    self._started = True
                    self._deliver(merge_engine_infos(infos))
                    self._send_outputs()
            case EngineDead(message):
                self._remove_replica(replica, message)

    def _choose(self, request: EngineRequest) -> Replica | None:
        if request.dp_rank is not None:
            return self._alive.get(request.dp_rank // self._parallel.attn_dp_size)
        candidates = [each for each in self._alive.values() if not each.engine_state.paused] or self._alive.values()
        return self._policy.choose(_prompt(request), {each: len(each.requests) for each in candidates})

    def _dispatch(self, request: EngineRequest, replica: Replica | None, may_retry: bool = True) -> None:
        if replica is None:
            self._abort(request.id, f"routed_dp_rank {request.dp_rank} names a replica that has failed.")
            return
        self._enqueue(replica, request)
        replica.requests[request.id] = request if may_retry and request.dp_rank is None else None

    def _start_call(self, request: ControlRequest) -> None:
        """Refuses beforehand what only some replicas would refuse, after the others had applied it."""
        call = request.call
        if isinstance(call, InitGroup):
            first, end = call.rank_offset, call.rank_offset + len(self._alive) * self._parallel.ranks
            if end > call.world_size:
                error = f"The replicas take the ranks {first} to {end - 1}, but world_size is {call.world_size}."
                self._responses.append(ControlResponse(request.id, error=error))
                return
        if isinstance(call, ReleaseMemory):
            self._broadcast(ControlRequest(request.id, GetLoad()), release=request)
        else:
            self._broadcast(request)

    def _broadcast(self, request: ControlRequest, release: ControlRequest | None = None) -> None:
        for position, replica in enumerate(self._alive.values()):
            call = request.call
            if isinstance(call, InitGroup):
                call = replace(call, rank_offset=call.rank_offset + position * self._parallel.ranks)
            self._enqueue(replica, ControlRequest(request.id, call))
        self._pending[request.id] = PendingCall(request, {}, release)

    def _is_busy(self, replica: Replica) -> bool:
        return bool(replica.requests) or any(replica.index not in each.responses for each in self._pending.values())

    def _enqueue(self, replica: Replica, command: Command) -> None:
        if not self._is_busy(replica):
            replica.last_heard = time.monotonic()  # an idle replica is silent
        replica.outbox.append(command)

    def _flush(self) -> None:
        for replica in self._alive.values():
            if replica.outbox:
                commands, replica.outbox = replica.outbox, []
                replica.link.send(commands)
        if self._timer is None and any(self._is_busy(each) for each in self._alive.values()):
            self._timer = asyncio.get_running_loop().call_later(min(1.0, self._timeout / 10), self._watch)

    def _update(self, replica: Replica, event: EngineOutputs) -> None:
        assert replica.info is not None
        replica.max_running = replica.info.max_running_requests if event.num_running is None else event.num_running
        for output in event.outputs:
            if output.finish is not None:
                replica.requests.pop(output.id, None)
            elif output.id in replica.requests:
                replica.requests[output.id] = None
        version = replica.engine_state.weight_version
        if event.outputs and version != self._state.weight_version:  # tokens count for the version last heard of
            self._deliver(EngineOutputs(engine_state=replace(self._state, weight_version=version)))
        if engine_state := event.engine_state:
            replica.engine_state = (
                engine_state if engine_state.weight_version is not None else EngineState(version, engine_state.paused)
            )
        self._outputs += event.outputs
        for response in event.replies:
            self._pending[response.id].responses[replica.index] = response
            self._finish_call(response.id)
        self._send_outputs()

    def _finish_call(self, call_id: int) -> None:
        """Does nothing until every live replica has responded."""
        request, responses, release = self._pending[call_id]
        if self._alive.keys() - responses.keys():
            return
        del self._pending[call_id]
        response = merge_responses(request, {index: responses[index] for index in self._alive})
        if release is None:
            self._responses.append(response)
            return
        loads = GetLoad().read_result(response.result).values()
        if any(load.running or (load.waiting and not self._state.paused) for load in loads):
            self._responses.append(ControlResponse(call_id, error=NOT_IDLE))
        else:
            self._broadcast(release)

    def _send_outputs(self) -> None:
        if not (alive := self._alive.values()):
            return
        self._flush()
        versions = {each.engine_state.weight_version for each in alive}
        version = versions.pop() if len(versions) == 1 else self._state.weight_version
        self._state = EngineState(version, any(each.engine_state.paused for each in alive))
        event = EngineOutputs(
            outputs=self._outputs,
            replies=self._responses,
            num_running=sum(each.max_running for each in alive),
            engine_state=self._state,
        )
        self._outputs, self._responses = [], []
        self._deliver(event)

    def _watch(self) -> None:
        """The watchdog. Its outputs keep `AsyncEngine`'s own watchdog quiet, which would end all replicas for one."""
        self._timer = None
        for replica in list(self._alive.values()):
            if self._is_busy(replica) and time.monotonic() - replica.last_heard > self._timeout:
                self._remove_replica(
                    replica, f"No step has finished in {self._timeout:g} seconds (--watchdog-timeout)."
                )
        self._send_outputs()

    def _remove_replica(self, replica: Replica, cause: str) -> None:
        if self._alive.pop(replica.index, None) is None:
            return
        replica.link.kill()
        message = f"Replica {replica.index} has failed. {cause}"
        if not (self._started and self._alive):
            self._alive.clear()
            self._deliver(EngineDead(message))
            return
        logger.error("%s Replicas left: %d.", message, len(self._alive))
        for request_id, request in replica.requests.items():
            if request is None:
                self._abort(request_id, message)
            else:
                # Only once, since it may be what ended this replica. A KV transfer in flight is not repeated.
                self._dispatch(replace(request, bootstrap=None), self._choose(request), may_retry=False)
        for call_id in list(self._pending):
            self._finish_call(call_id)
        self._send_outputs()

    def _abort(self, request_id: int, message: str) -> None:
        self._outputs.append(RequestOutput(id=request_id, tokens=[], finish=Finish("abort", message, 503)))


def _prompt(request: EngineRequest) -> bytes:
    """All that a cached page depends on, in order. A multimodal item's hash goes before its placeholder tokens."""
    pieces, start = [ascii((request.cache_salt, request.adapter)).encode()], 0
    for item in request.media:
        end = item.span.start * TOKEN_BYTES
        pieces += (request.packed_prompt[start:end], item.key)
        start = end
    return b"".join([*pieces, request.packed_prompt[start:]])
