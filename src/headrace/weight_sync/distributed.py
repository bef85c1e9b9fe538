"""Weight updates across all ranks. No rank writes a weight unless all have passed their checks."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from headrace.contract.control import (
    DestroyGroup,
    InitGroup,
    ReleaseMemory,
    ResumeMemory,
    Tag,
    UpdateFromDisk,
    UpdateFromGroup,
    UpdateFromTensors,
    UpdateWeights,
    tags_of,
)
from headrace.distributed import RpcClient
from headrace.errors import RequestError
from headrace.weight_sync.updater import LocalWeightUpdater, PreparedUpdate

HEARTBEAT_SECONDS = 0.1
PIECE_BYTES = 64 << 20

Handlers = dict[type, Callable[[Any], Any]]


class Fetch(Struct):
    ticket: int
    call: UpdateFromDisk | UpdateFromGroup | None  # None if the tensors will follow as `TensorChunk`s


class TensorChunk(Struct):
    """Some bytes of one tensor."""

    ticket: int
    name: str
    dtype: str
    shape: list[int]
    first: int
    data: bytes


class Prepare(Struct):
    ticket: int


class Write(Struct):
    """Writes the update that was prepared last."""


class Discard(Struct):
    ticket: int


class Fetched(NamedTuple):
    ticket: int
    own: Any
    needs_sending: bool  # the other ranks have nothing of it yet


class DistributedWeightUpdater:
    def __init__(self, local: LocalWeightUpdater, rpc: RpcClient) -> None:
        self._local = local
        self._rpc = rpc
        self._tickets = count()
        self.undefined: set[str] = set()

    @property
    def handlers(self) -> Handlers:
        return {InitGroup: self._join, DestroyGroup: self._leave}

    @property
    def released(self) -> Collection[Tag]:
        return self._local.released

    def fetch(self, call: UpdateWeights) -> Future[Any]:
        own, ticket = self._local.fetch(call), next(self._tickets)
        shared = call if isinstance(call, UpdateFromDisk | UpdateFromGroup) else None
        fetched = _after(
            own, self._rpc.ask(Fetch(ticket, shared)), result=lambda: Fetched(ticket, own.result(), not shared)
        )
        fetched.add_done_callback(lambda done: self._rpc.postpone(Discard(ticket)) if done.exception() else None)
        return fetched

    def prepare(self, fetched: Fetched) -> Callable[[Callable[[], None]], bool]:
        ticket, own, needs_sending = fetched
        try:
            prepared = self._local.prepare(own)
            for name, tensor in own.items() if self._rpc.others and needs_sending else ():
                self._hand_over(ticket, name, tensor)
            self._rpc.ask(Prepare(ticket)).result()
        except RequestError:
            self._rpc.tell(Discard(ticket))
            raise
        return partial(self._write, prepared)

    def release(self, tags: Collection[Tag]) -> None:
        if "weights" in tags and not self._local.keeps_weights:
            self.undefined |= self._local.names
        others = self._rpc.ask(ReleaseMemory(tags=list(tags)))
        self._local.release(tags)
        others.result()

    def resume(self, tags: Collection[Tag]) -> None:
        released = [tag for tag in tags if tag in self.released]
        try:
            self._rpc.ask(ResumeMemory(tags=list(tags))).result()
            self._local.resume(tags)
        except RequestError:
            if released:  # all ranks resume, or none
                self._rpc.ask(ReleaseMemory(tags=released)).result()
            raise

    def _hand_over(self, ticket: int, name: str, tensor: Tensor) -> None:
        dtype, raw = str(tensor.dtype).removeprefix("torch."), _bytes_of(tensor)
        for first in range(0, max(1, len(raw)), PIECE_BYTES):
            data = raw[first : first + PIECE_BYTES].cpu().numpy().tobytes()
            self._rpc.tell(TensorChunk(ticket, name, dtype, list(tensor.shape), first, data))

    def _write(self, prepared: PreparedUpdate, heartbeat: Callable[[], None]) -> bool:
        self.undefined |= prepared.names  # and they stay so if any rank fails
        others = self._rpc.ask(Write())
        try:
            prepared.write(heartbeat)
        finally:
            while wait([others], HEARTBEAT_SECONDS).not_done:
                heartbeat()
        others.result()
        self.undefined -= prepared.names
        return prepared.changes_encoders

    def _join(self, request: InitGroup) -> Future[Any]:
        if (last := request.rank_offset + len(self._rpc.others)) >= request.world_size:
            raise RequestError(
                f"This engine takes the ranks {request.rank_offset} to {last}, but world_size is {request.world_size}."
            )
        return _after(self._local.groups.join(request), self._rpc.ask(request))

    def _leave(self, request: DestroyGroup) -> Future[Any]:
        return _after(self._local.groups.leave(request), self._rpc.ask(request))


class WorkerWeightUpdater:
    """Serves a `DistributedWeightUpdater`'s requests, on any rank but 0."""

    def __init__(self, local: LocalWeightUpdater, rank: int) -> None:
        self._local = local
        self._rank = rank
        self._fetches: dict[int, Future[Any]] = {}
        self._prepared: dict[int, PreparedUpdate] = {}  # at most one

    @property
    def handlers(self) -> Handlers:
        local = self._local
        return {
            Fetch: self._fetch,
            TensorChunk: self._receive_chunk,
            Prepare: self._prepare,
            Write: lambda _: self._prepared.popitem()[1].write(lambda: None),
            Discard: self._discard,
            ReleaseMemory: lambda request: local.release(tags_of(request)),
            ResumeMemory: lambda request: local.resume(tags_of(request)),
            InitGroup: lambda request: local.groups.join(
                replace(request, rank_offset=request.rank_offset + self._rank)
            ),
            DestroyGroup: local.groups.leave,
        }

    def _fetch(self, request: Fetch) -> Future[Any]:
        fetch = self._fetches[request.ticket] = self._local.fetch(request.call or UpdateFromTensors(named_tensors=[]))
        return _after(fetch)

    def _receive_chunk(self, chunk: TensorChunk) -> None:
        tensors = self._fetches[chunk.ticket].result()
        if not chunk.first:
            tensors[chunk.name] = torch.empty(chunk.shape, dtype=getattr(torch, chunk.dtype))
        _bytes_of(tensors[chunk.name]).numpy()[chunk.first :][: len(chunk.data)] = np.frombuffer(chunk.data, np.uint8)

    def _prepare(self, request: Prepare) -> None:
        self._prepared = {request.ticket: self._local.prepare(self._fetches.pop(request.ticket).result())}

    def _discard(self, request: Discard) -> None:
        self._fetches.pop(request.ticket, None)
        self._prepared.pop(request.ticket, None)


def _after(*futures: Future[Any], result: Callable[[], Any] = lambda: None) -> Future[Any]:
    """It ends when all have, and fails if any has."""
    joint: Future[Any] = Future()

    def proceed(_: object = None) -> None:
        if pending := next((each for each in futures if not each.done()), None):
            pending.add_done_callback(proceed)
        elif error := next(filter(None, (each.exception() for each in futures)), None):
            joint.set_exception(error)
        else:
            joint.set_result(result())

    proceed()
    return joint


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
