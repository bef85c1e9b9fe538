"""What the two sides of a handoff have in common. Requests wait at the gate for as long as their room is open.

    decode   ── Want ──▶            ── Accept ──▶
    prefill              ◀─ Offer ──              ◀─ pages

Until the `Accept`, either side may `Quit`, and the other is then free at once.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from headrace.contract.kv_transfer import TransferPages, TransferSpec
from headrace.contract.messages import EngineRequest, Finish
from headrace.kv_cache import KVCacheManager, TransferPageManager
from headrace.scheduler import DPScheduler, Request

KVReady = Future[int | Finish]
"""The lane in which a request is to run, or how it ends."""

WEIGHT_VERSION = "weight version"  # one of the terms
WARNING_SECONDS = 10.0  # between two

logger = logging.getLogger(__name__)


def decided(outcome: int | Finish) -> KVReady:
    verdict: KVReady = Future()
    verdict.set_result(outcome)
    return verdict


@dataclass(eq=False)
class Transfer:
    """One prompt's transfer, which all its samples wait for."""

    number: int
    prompt: str
    request: Request  # it stands for them, and is never scheduled
    attn_dp_rank: int
    cache: KVCacheManager
    deadline: float
    verdict: KVReady = field(default_factory=Future)
    members: set[int] = field(default_factory=set)  # the ids of the unfinished requests
    pages: range = range(0)
    transfer_pages: TransferPages | None = None
    shipped: Future[str | None] | None = None  # while it is not done, the parcel is being touched

    def __post_init__(self) -> None:
        self.parcels = TransferPageManager(self.cache)
        self.verdict.set_running_or_notify_cancel()  # so that a request which leaves cannot cancel it for the others

    def decide(self, outcome: int | Finish) -> None:
        if not self.verdict.done():
            self.verdict.set_result(outcome)

    def release(self) -> None:
        if self.transfer_pages is not None:
            self.parcels.release(self.transfer_pages)
        self.transfer_pages = self.shipped = None


class KVConnector(ABC):
    def __init__(self, scheduler: DPScheduler, terms: Mapping[str, str], timeout: float) -> None:
        """`terms` are those at the start."""
        self.weights: Callable[[], tuple[str | None, int]] = lambda: (None, 0)  # as `PauseController.weights`
        self._scheduler = scheduler
        self._terms = terms
        self._timeout = timeout
        self._joined: dict[int, Transfer] = {}  # by the id of a request
        self._quiet_until = 0.0

    @abstractmethod
    def __bool__(self) -> bool:
        """Whether `advance` may have something to do."""

    @abstractmethod
    def enter(self, submit: EngineRequest) -> KVReady: ...

    @abstractmethod
    def advance(self) -> None:
        """Call this before each plan."""

    @abstractmethod
    def parcels(self) -> list[TransferPages]:
        """All that it holds, for audits."""

    @abstractmethod
    def close(self) -> None: ...

    def leave(self, request_id: int) -> None:
        """The request has ended, in whatever way."""
        if room := self._joined.pop(request_id, None):
            room.members.remove(request_id)

    def _open(self, submit: EngineRequest) -> Transfer | Finish:
        assert submit.bootstrap is not None
        request = Request(submit)
        promised = (room.attn_dp_rank for room in self._joined.values() if not room.verdict.done())
        attn_dp_rank, refusal = self._scheduler.place(request, submit.dp_rank, promised)
        cache, deadline = self._scheduler.schedulers[attn_dp_rank].cache, time.monotonic() + self._timeout
        return refusal or Transfer(
            submit.bootstrap.room, submit.bootstrap.prompt, request, attn_dp_rank, cache, deadline
        )

    def _join(self, room: Transfer, submit: EngineRequest) -> KVReady:
        if submit.bootstrap and submit.bootstrap.prompt != room.prompt:
            return decided(Finish("abort", f"bootstrap_room {room.number} is in use for another prompt.", 400))
        room.members.add(submit.id)
        self._joined[submit.id] = room
        return room.verdict

    def _terms_of(self, room: Transfer) -> dict[str, str]:
        adapter = room.request.adapter.digest if room.request.adapter else ""
        version, unnamed_updates = self.weights()
        version = f"{self._terms[WEIGHT_VERSION] if version is None else version}+{unnamed_updates}"
        return {**self._terms, WEIGHT_VERSION: version, "adapter": adapter, "prompt": room.prompt}

    def _ship(self, room: Transfer, transfer_spec: TransferSpec) -> Future[str | None]:
        self._scheduler.move_pages()
        room.shipped = self._scheduler.offloaders[room.attn_dp_rank].ship(transfer_spec)
        return room.shipped

    def _warn(self, room: Transfer, reason: str) -> None:
        """A peer that is down or set up wrongly fails every request, so most go to the debug log."""
        if loud := time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + WARNING_SECONDS
        logger.log(logging.WARNING if loud else logging.DEBUG, "No pages move in room %d: %s.", room.number, reason)
