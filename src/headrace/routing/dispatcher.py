"""Several replicas that look like one engine to the front end. All of this runs on the front end's event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from headrace.contract.flags import Flags
from headrace.contract.layout import Layout
from headrace.contract.messages import (
    TOKEN_BYTES,
    Abort,
    Call,
    Command,
    Errand,
    Event,
    Failed,
    Finish,
    Output,
    Ready,
    Reply,
    Report,
    Standing,
    Submit,
)
from headrace.contract.orders import JoinGroup, Release
from headrace.contract.pages import Bootstrap
from headrace.routing.merging import merge_ready, merge_replies
from headrace.routing.policy import Balance, CacheAware

logger = logging.getLogger(__name__)


class Link(Protocol):
    """The way to one engine."""

    def send(self, commands: Sequence[Command]) -> None: ...

    def kill(self) -> None:
        """Ends it, without waiting for that."""


@dataclass(eq=False)
class Replica:
    index: int
    link: Link
    standing: Standing
    ready: Ready | None = None
    seats: int = 0
    heard: float = 0.0
    # Its unfinished requests by id, each with its `Submit` for as long as another replica could take it over.
    requests: dict[int, Submit | None] = field(default_factory=dict)
    questions: set[int] = field(default_factory=set)
    outbox: list[Command] = field(default_factory=list)

    @property
    def owes(self) -> bool:
        return bool(self.requests or self.questions)


class Poll(NamedTuple):
    """A question to all replicas."""

    question: Call | Errand
    replies: dict[int, Reply]  # by replica
    then: Errand | None  # what it only prepares for


class Dispatcher:
    """A replica that dies or hangs is left out for good, and the others go on."""

    def __init__(self, flags: Flags, links: Sequence[Link], deliver: Callable[[Event], None]) -> None:
        self._layout = Layout.of(flags)
        self._timeout = flags.watchdog_timeout
        self._deliver = deliver
        self._standing = Standing(flags.weight_version)  # the version is the last that all have had
        self._living = {index: Replica(index, link, self._standing) for index, link in enumerate(links)}
        self._policy: CacheAware[Replica] = CacheAware(Balance())
        self._polls: dict[int, Poll] = {}
        self._outputs: list[Output] = []  # these two go with the next report
        self._replies: list[Reply] = []
        self._started = False
        self._timer: asyncio.TimerHandle | None = None

    def send(self, commands: Sequence[Command]) -> None:
        """Takes the front end's commands."""
        homes: dict[Bootstrap, Replica | None] = {}  # a prompt's pages go to one replica, so all its samples must
        for command in commands if self._living else ():
            match command:
                case Submit(bootstrap=None):
                    self._place(command, self._choose(command))
                case Submit(bootstrap=Bootstrap() as bootstrap):
                    homes[bootstrap] = homes.get(bootstrap) or self._choose(command)
                    self._place(command, homes[bootstrap])
                case Abort(request_id):
                    for replica in self._living.values():
                        if request_id in replica.requests:
                            replica.requests[request_id] = None
                            self._post(replica, command)
                case Errand(order=Release() | JoinGroup()):
                    self._poll(Call(command.id, "load"), then=command)
                case Call() | Errand():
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
            case Report():
                self._absorb(replica, event)
            case Ready():
                replica.ready, replica.seats = event, event.max_running_requests
                if len(readies := [each.ready for each in self._living.values() if each.ready]) == len(self._living):
                    self._started = True
                    self._deliver(merge_ready(readies))
                    self._report()
            case Failed(message):
                self._lose(replica, message)

    def _choose(self, submit: Submit) -> Replica | None:
        if submit.dp_rank is not None:
            return self._living.get(submit.dp_rank // self._layout.lanes)
        candidates = [each for each in self._living.values() if not each.standing.halted] or self._living.values()
        return self._policy.choose(_prompt(submit), {each: len(each.requests) for each in candidates})

    def _place(self, submit: Submit, replica: Replica | None, may_move: bool = True) -> None:
        if replica is None:
            self._end(submit.id, f"routed_dp_rank {submit.dp_rank} names a replica that has failed.")
            return
        self._post(replica, submit)
        replica.requests[submit.id] = submit if may_move and submit.dp_rank is None else None

    def _poll(self, question: Call | Errand, then: Errand | None = None) -> None:
        self._polls[question.id] = Poll(question, {}, then)
        for position, replica in enumerate(self._living.values()):
            own = question
            if isinstance(own, Errand) and isinstance(join := own.order, JoinGroup):
                own = Errand(own.id, replace(join, rank=join.rank + position * self._layout.ranks))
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

    def _absorb(self, replica: Replica, report: Report) -> None:
        assert replica.ready is not None
        replica.seats = replica.ready.max_running_requests if report.seats is None else report.seats
        for output in report.outputs:
            if output.finish is not None:
                replica.requests.pop(output.id, None)
            elif output.id in replica.requests:
                replica.requests[output.id] = None
        version = replica.standing.weight_version
        if report.outputs and version != self._standing.weight_version:  # tokens count for the version last heard of
            self._deliver(Report(standing=replace(self._standing, weight_version=version)))
        if standing := report.standing:
            replica.standing = standing if standing.weight_version is not None else Standing(version, standing.halted)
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
            self._replies.append(Reply(poll_id, False, reply.load, refusal=refusal))
        else:
            self._poll(then)

    def _obstacle(self, errand: Errand, state: Reply) -> str | None:
        """What only some of the replicas would refuse, after the others had gone ahead."""
        if isinstance(join := errand.order, JoinGroup):
            if (end := join.rank + len(self._living) * self._layout.ranks) > join.size:
                return f"The replicas take the ranks {join.rank} to {end - 1}, but world_size is {join.size}."
        elif state.load.running or (state.load.waiting and not self._standing.halted):
            return "Memory cannot be released while a replica has requests. Wait, or pause with abort or retract."
        return None

    def _report(self) -> None:
        if not (living := self._living.values()):
            return
        self._flush()
        versions = {each.standing.weight_version for each in living}
        version = versions.pop() if len(versions) == 1 else self._standing.weight_version
        self._standing = Standing(version, any(each.standing.halted for each in living))
        report = Report(self._outputs, self._replies, sum(each.seats for each in living), self._standing)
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
            self._deliver(Failed(message))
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
        self._outputs.append(Output(request_id, [], finish=Finish("abort", message, 503)))


def _prompt(submit: Submit) -> bytes:
    """All that a cached page depends on, in order. A medium's tokens are placeholders, so its key goes before them."""
    pieces, start = [ascii((submit.cache_salt, submit.adapter)).encode()], 0
    for medium in submit.media:
        end = medium.span.start * TOKEN_BYTES
        pieces += (submit.packed_prompt[start:end], medium.key)
        start = end
    return b"".join([*pieces, submit.packed_prompt[start:]])
