"""Several replicas that look like one engine to the front end. All of this runs on the front end's event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from headrace.config.parallel import ParallelConfig
from headrace.config.server_args import Flags
from headrace.contract.control import JoinGroup, Release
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
    StatsRequest,
)
from headrace.router.dp_merge import merge_ready, merge_replies
from headrace.router.policy import Balance, CacheAware

logger = logging.getLogger(__name__)


class ReplicaLink(Protocol):
    """The way to one engine."""

    def send(self, commands: Sequence[Command]) -> None: ...

    def kill(self) -> None:
        """Ends it, without waiting for that."""


@dataclass(eq=False)
class Replica:
    index: int
    link: ReplicaLink
    engine_state: EngineState
    ready: EngineInfo | None = None
    seats: int = 0
    heard: float = 0.0
    # Its unfinished requests by id, each with its `EngineRequest` for as long as another replica could take it over.
    requests: dict[int, EngineRequest | None] = field(default_factory=dict)
    questions: set[int] = field(default_factory=set)
    outbox: list[Command] = field(default_factory=list)

    @property
    def owes(self) -> bool:
        return bool(self.requests or self.questions)


class PendingCall(NamedTuple):
    """A question to all replicas."""

    question: StatsRequest | ControlRequest
    replies: dict[int, ControlResponse]  # by replica
    then: ControlRequest | None  # what it only prepares for


class DPController:
    """A replica that dies or hangs is left out for good, and the others go on."""

    def __init__(self, flags: Flags, links: Sequence[ReplicaLink], deliver: Callable[[Event], None]) -> None:
        self._layout = ParallelConfig.of(flags)
        self._timeout = flags.watchdog_timeout
        self._deliver = deliver
        self._standing = EngineState(flags.weight_version)  # the version is the last that all have had
        self._living = {index: Replica(index, link, self._standing) for index, link in enumerate(links)}
        self._policy: CacheAware[Replica] = CacheAware(Balance())
        self._polls: dict[int, PendingCall] = {}
        self._outputs: list[RequestOutput] = []  # these two go with the next report
        self._replies: list[ControlResponse] = []
        self._started = False
        self._timer: asyncio.TimerHandle | None = None

    def send(self, commands: Sequence[Command]) -> None:
        """Takes the front end's commands."""
        homes: dict[Bootstrap, Replica | None] = {}  # a prompt's pages go to one replica, so all its samples must
        for command in commands if self._living else ():
            match command:
                case EngineRequest(bootstrap=None):
                    self._place(command, self._choose(command))
                case EngineRequest(bootstrap=Bootstrap() as bootstrap):
                    homes[bootstrap] = homes.get(bootstrap) or self._choose(command)
                    self._place(command, homes[bootstrap])
                case Abort(request_id):
                    for replica in self._living.values():
                        if request_id in replica.requests:
                            replica.requests[request_id] = None
                            self._post(replica, command)
                case ControlRequest(order=Release() | JoinGroup()):
                    self._poll(StatsRequest(command.id, "load"), then=command)
                case StatsRequest() | ControlRequest():
                    self._poll(command)
        self._flush()
        if self._outputs:  # not at once, since the front end has yet to note these requests
            asyncio.get_running_loop().call_soon(self._report)

    def hear(self, index: int, event: Event) -> None:
        """Takes a message from a replica."""
        if (replica := self._living.get(index)) is None:
            return
        replica.heard = time.monotonic()
        match event:
            case EngineOutputs():
                self._update(replica, event)
            case EngineInfo():
                replica.ready, replica.seats = event, event.max_running_requests
                if len(readies := [each.ready for each in self._living.values() if each.ready]) == len(self._living):
                    self._started = True
                    self._deliver(merge_ready(readies))
                    self._report()
            case EngineDead(message):
                self._lose(replica, message)

    def _choose(self, submit: EngineRequest) -> Replica | None:
        if submit.dp_rank is not None:
            return self._living.get(submit.dp_rank // self._layout.attn_dp_size)
        candidates = [each for each in self._living.values() if not each.engine_state.paused] or self._living.values()
        return self._policy.choose(_prompt(submit), {each: len(each.requests) for each in candidates})

    def _place(self, submit: EngineRequest, replica: Replica | None, may_move: bool = True) -> None:
        if replica is None:
            self._end(submit.id, f"routed_dp_rank {submit.dp_rank} names a replica that has failed.")
            return
        self._post(replica, submit)
        replica.requests[submit.id] = submit if may_move and submit.dp_rank is None else None

    def _poll(self, question: StatsRequest | ControlRequest, then: ControlRequest | None = None) -> None:
        self._polls[question.id] = PendingCall(question, {}, then)
        for position, replica in enumerate(self._living.values()):
            own = question
            if isinstance(own, ControlRequest) and isinstance(join := own.order, JoinGroup):
                own = ControlRequest(own.id, replace(join, rank=join.rank + position * self._layout.ranks))
            self._post(replica, own)
            replica.questions.add(question.id)

    def _post(self, replica: Replica, command: Command) -> None:
        if not replica.owes:
            replica.heard = time.monotonic()  # it has had no reason to speak
        replica.outbox.append(command)

    def _flush(self) -> None:
        for replica in self._living.values():
            if replica.outbox:
                commands, replica.outbox = replica.outbox, []
                replica.link.send(commands)
        if self._timer is None and any(each.owes for each in self._living.values()):
            self._timer = asyncio.get_running_loop().call_later(min(1.0, self._timeout / 10), self._watch)

    def _update(self, replica: Replica, report: EngineOutputs) -> None:
        assert replica.ready is not None
        replica.seats = replica.ready.max_running_requests if report.seats is None else report.seats
        for output in report.outputs:
            if output.finish is not None:
                replica.requests.pop(output.id, None)
            elif output.id in replica.requests:
                replica.requests[output.id] = None
        version = replica.engine_state.weight_version
        if report.outputs and version != self._standing.weight_version:  # tokens count for the version last heard of
            self._deliver(EngineOutputs(engine_state=replace(self._standing, weight_version=version)))
        if engine_state := report.engine_state:
            replica.engine_state = (
                engine_state if engine_state.weight_version is not None else EngineState(version, engine_state.paused)
            )
        self._outputs += report.outputs
        for reply in report.replies:
            replica.questions.remove(reply.id)
            self._polls[reply.id].replies[replica.index] = reply
            self._conclude(reply.id)
        self._report()

    def _conclude(self, poll_id: int) -> None:
        if any(poll_id in each.questions for each in self._living.values()):
            return
        question, replies, then = self._polls.pop(poll_id)
        reply = merge_replies(question, {index: replies[index] for index in self._living})
        if then is None:
            self._replies.append(reply)
        elif refusal := self._obstacle(then, reply):
            self._replies.append(ControlResponse(poll_id, False, reply.load, refusal=refusal))
        else:
            self._poll(then)

    def _obstacle(self, control_request: ControlRequest, state: ControlResponse) -> str | None:
        """What only some of the replicas would refuse, after the others had gone ahead."""
        if isinstance(join := control_request.order, JoinGroup):
            if (end := join.rank + len(self._living) * self._layout.ranks) > join.size:
                return f"The replicas take the ranks {join.rank} to {end - 1}, but world_size is {join.size}."
        elif state.load.running or (state.load.waiting and not self._standing.paused):
            return "Memory cannot be released while a replica has requests. Wait, or pause with abort or retract."
        return None

    def _report(self) -> None:
        if not (living := self._living.values()):
            return
        self._flush()
        versions = {each.engine_state.weight_version for each in living}
        version = versions.pop() if len(versions) == 1 else self._standing.weight_version
        self._standing = EngineState(version, any(each.engine_state.paused for each in living))
        report = EngineOutputs(self._outputs, self._replies, sum(each.seats for each in living), self._standing)
        self._outputs, self._replies = [], []
        self._deliver(report)

    def _watch(self) -> None:
        """Its report keeps the front end's own watchdog quiet, which would end all replicas for one."""
        self._timer = None
        for replica in list(self._living.values()):
            if replica.owes and time.monotonic() - replica.heard > self._timeout:
                self._lose(replica, f"No step has finished in {self._timeout:g} seconds (--watchdog-timeout).")
        self._report()

    def _lose(self, replica: Replica, cause: str) -> None:
        if self._living.pop(replica.index, None) is None:
            return
        replica.link.kill()
        message = f"Replica {replica.index} has failed. {cause}"
        if not (self._started and self._living):
            self._living.clear()
            self._deliver(EngineDead(message))
            return
        logger.error("%s Replicas left: %d.", message, len(self._living))
        for request_id, submit in replica.requests.items():
            if submit is None:
                self._end(request_id, message)
            else:
                # Only once, since it may be what ended this replica. Pages that were on their way do not come again.
                self._place(replace(submit, bootstrap=None), self._choose(submit), may_move=False)
        for poll_id in replica.questions:
            self._conclude(poll_id)
        self._report()

    def _end(self, request_id: int, message: str) -> None:
        self._outputs.append(RequestOutput(request_id, [], finish=Finish("abort", message, 503)))


def _prompt(submit: EngineRequest) -> bytes:
    """All that a cached page depends on, in order. A medium's tokens are placeholders, so its key goes before them."""
    pieces, start = [ascii((submit.cache_salt, submit.adapter)).encode()], 0
    for mm_item in submit.media:
        end = mm_item.span.start * TOKEN_BYTES
        pieces += (submit.packed_prompt[start:end], mm_item.key)
        start = end
    return b"".join([*pieces, submit.packed_prompt[start:]])
