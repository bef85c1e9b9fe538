"""A trainer's orders, carried out on every rank. No rank writes a weight unless all have passed their checks."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import safetensors.torch
import torch
from msgspec import Struct
from msgspec.structs import replace

from headrace.contract.errors import RequestError
from headrace.contract.orders import Broadcasts, Folder, JoinGroup, LeaveGroup, Release, Resume, Source, Tag, Tensors
from headrace.parallel import Crew
from headrace.rollouts.trainee import DeviceTrainee

BEAT_SECONDS = 0.1

Handlers = dict[type, Callable[[Any], Any]]


class Fetch(Struct):
    ticket: int
    source: Folder | Broadcasts | None  # None if the tensors will be handed over


class HandOver(Struct):
    """One tensor, in the format of safetensors."""

    ticket: int
    saved: bytes


class Prepare(Struct):
    ticket: int


class Write(Struct):
    """What was prepared last."""


class Discard(Struct):
    ticket: int


class Fetched(NamedTuple):
    ticket: int
    own: Any


class SpreadTrainee:
    def __init__(self, local: DeviceTrainee, crew: Crew) -> None:
        self._local = local
        self._crew = crew
        self._tickets = count()

    @property
    def handlers(self) -> Handlers:
        return {JoinGroup: self._join, LeaveGroup: self._leave}

    @property
    def released(self) -> Collection[Tag]:
        return self._local.released

    def fetch(self, source: Source) -> Future[Any]:
        own, ticket = self._local.fetch(source), next(self._tickets)
        fetched = _both(own, self._crew.ask(Fetch(ticket, None if isinstance(source, Tensors) else source)), ticket)
        fetched.add_done_callback(lambda done: self._crew.postpone(Discard(ticket)) if done.exception() else None)
        return fetched

    def prepare(self, fetched: Fetched) -> Callable[[Callable[[], None]], None]:
        ticket, own = fetched
        try:
            write = self._local.prepare(own)
            for name, tensor in own.items() if self._crew.others and isinstance(own, dict) else ():
                self._crew.tell(HandOver(ticket, safetensors.torch.save({name: _apart(tensor)})))
            self._crew.ask(Prepare(ticket)).result()
        except RequestError:
            self._crew.tell(Discard(ticket))
            raise
        return partial(self._write, write)

    def release(self, tags: Collection[Tag]) -> None:
        others = self._crew.ask(Release(frozenset(tags)))
        self._local.release(tags)
        others.result()

    def resume(self, tags: Collection[Tag]) -> None:
        released = [tag for tag in tags if tag in self.released]
        try:
            self._crew.ask(Resume(frozenset(tags))).result()
            self._local.resume(tags)
        except RequestError:
            self._crew.ask(Release(frozenset(released))).result()  # all or none
            raise

    def _write(self, write: Callable[[Callable[[], None]], None], beat: Callable[[], None]) -> None:
        others = self._crew.ask(Write())
        write(beat)
        while wait([others], BEAT_SECONDS).not_done:
            beat()
        others.result()

    def _join(self, order: JoinGroup) -> Future[Any]:
        if (last := order.rank + len(self._crew.others)) >= order.size:
            raise RequestError(f"This engine takes the ranks {order.rank} to {last}, but world_size is {order.size}.")
        return _both(self._local.groups.join(order), self._crew.ask(order))

    def _leave(self, order: LeaveGroup) -> Future[Any]:
        return _both(self._local.groups.leave(order), self._crew.ask(order))


class FollowingTrainee:
    """The other end, on any rank but 0."""

    def __init__(self, local: DeviceTrainee, rank: int) -> None:
        self._local = local
        self._rank = rank
        self._fetches: dict[int, Future[Any]] = {}
        self._prepared: dict[int, Callable[[Callable[[], None]], None]] = {}  # at most one

    @property
    def handlers(self) -> Handlers:
        local = self._local
        return {
            Fetch: self._fetch,
            HandOver: lambda order: self._fetches[order.ticket].result().update(safetensors.torch.load(order.saved)),
            Prepare: self._prepare,
            Write: lambda _: self._prepared.popitem()[1](lambda: None),
            Discard: self._discard,
            Release: lambda order: local.release(order.tags),
            Resume: lambda order: local.resume(order.tags),
            JoinGroup: lambda order: local.groups.join(replace(order, rank=order.rank + self._rank)),
            LeaveGroup: local.groups.leave,
        }

    def _fetch(self, order: Fetch) -> Future[Any]:
        fetch = self._fetches[order.ticket] = self._local.fetch(order.source or Tensors({}))
        return _both(fetch, fetch)

    def _prepare(self, order: Prepare) -> None:
        self._prepared = {order.ticket: self._local.prepare(self._fetches.pop(order.ticket).result())}

    def _discard(self, order: Discard) -> None:
        self._fetches.pop(order.ticket, None)
        self._prepared.pop(order.ticket, None)


def _both(own: Future[Any], others: Future[Any], ticket: int | None = None) -> Future[Any]:
    """It ends when both have, and fails if either has. Only with a `ticket` does it have a result."""
    joint: Future[Any] = Future()

    def end(_: Future[Any]) -> None:
        if error := own.exception() or others.exception():
            joint.set_exception(error)
        else:
            joint.set_result(None if ticket is None else Fetched(ticket, own.result()))

    others.add_done_callback(lambda _: own.add_done_callback(end))
    return joint


def _apart(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors takes no view of a larger tensor."""
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
