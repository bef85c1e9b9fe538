"""The KV connector's base class, for PD disaggregation. Requests stay pending until their transfer is resolved.

    decode   ── Want ──▶            ── Accept ──▶
    prefill              ◀─ Offer ──              ◀─ pages

Until the `Accept`, either side may `Quit`, and the other is then free at once.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from headrace.contract.kv_transfer import TransferPages, TransferSpec
from headrace.contract.messages import Finish
from headrace.engine.weight_version import WeightVersion
from headrace.kv_cache import TransferPageManager
from headrace.scheduler import Request, Scheduler
from headrace.scheduler.dp_attention import choose_rank

KVReady = Future[int | Finish]
"""Resolves to the DP-attention rank on which a request is to run, or to the `Finish` that ends it."""

WEIGHT_VERSION = "weight version"  # a key of the fingerprint
WARNING_SECONDS = 10.0  # the least interval between two warnings

logger = logging.getLogger(__name__)


def resolved(outcome: int | Finish) -> KVReady:
    kv_ready: KVReady = Future()
    kv_ready.set_result(outcome)
    return kv_ready


@dataclass(eq=False, kw_only=True)
class Transfer:
    """One prompt's transfer, which all its samples wait for."""

    room: int  # bootstrap_room
    prompt: str  # its digest
    request: Request  # stands in for the samples, and is never scheduled
    attn_dp_rank: int
    scheduler: Scheduler  # that rank's
    deadline: float
    kv_ready: KVReady = field(default_factory=Future)
    members: dict[int, Request] = field(default_factory=dict)  # the unfinished samples, by id
    pages: range = range(0)
    host_pages: TransferPages | None = None
    in_flight: Future[str | None] | None = None  # until it is done, the host pages are in use

    def __post_init__(self) -> None:
        self.cache = self.scheduler.cache
        self.page_manager = TransferPageManager(self.cache)
        self.kv_ready.set_running_or_notify_cancel()  # so that a request which leaves cannot cancel it for the others

    def resolve(self, outcome: int | Finish) -> None:
        if not self.kv_ready.done():
            self.kv_ready.set_result(outcome)

    def release(self) -> None:
        if self.host_pages is not None:
            self.page_manager.release(self.host_pages)
        self.host_pages = self.in_flight = None


class KVConnector(ABC):
    def __init__(
        self,
        schedulers: Sequence[Scheduler],
        weight_version: WeightVersion,
        fingerprint: Mapping[str, str],
        timeout: float,
    ) -> None:
        """`schedulers` go by DP-attention rank. `fingerprint` is what both servers must agree on, as of start-up."""
        self._schedulers = schedulers
        self._weight_version = weight_version
        self._fingerprint = fingerprint
        self._timeout = timeout
        self._joined: dict[int, Transfer] = {}  # by the id of a request
        self._quiet_until = 0.0

    @abstractmethod
    def __bool__(self) -> bool:
        """Whether `advance` may have something to do."""

    @abstractmethod
    def enter(self, request: Request) -> KVReady: ...

    @abstractmethod
    def advance(self) -> None:
        """Call this before each `schedule`."""

    @abstractmethod
    def pages_in_transfer(self) -> list[TransferPages]:
        """All the host pages that it holds, for audits."""

    @abstractmethod
    def close(self) -> None: ...

    def leave(self, request_id: int) -> None:
        """The request has ended, in whatever way."""
        if transfer := self._joined.pop(request_id, None):
            del transfer.members[request_id]

    def _open(self, request: Request) -> Transfer | Finish:
        assert request.bootstrap is not None
        stand_in = request.clone()
        if error := self._schedulers[0].prepare(stand_in):
            return error
        incoming = (transfer.attn_dp_rank for transfer in self._joined.values() if not transfer.kv_ready.done())
        attn_dp_rank = choose_rank(self._schedulers, stand_in, incoming)
        return Transfer(
            room=request.bootstrap.room,
            prompt=request.bootstrap.prompt,
            request=stand_in,
            attn_dp_rank=attn_dp_rank,
            scheduler=self._schedulers[attn_dp_rank],
            deadline=time.monotonic() + self._timeout,
        )

    def _join(self, transfer: Transfer, request: Request) -> KVReady:
        if request.bootstrap and request.bootstrap.prompt != transfer.prompt:
            return resolved(Finish("abort", f"bootstrap_room {transfer.room} is in use for another prompt.", 400))
        transfer.members[request.id] = request
        self._joined[request.id] = transfer
        return transfer.kv_ready

    def _fingerprint_of(self, transfer: Transfer) -> dict[str, str]:
        adapter = transfer.request.adapter.digest if transfer.request.adapter else ""
        name = self._weight_version.name
        if name is None:
            name = self._fingerprint[WEIGHT_VERSION]
        version = f"{name}+{self._weight_version.unnamed_updates}"
        return {**self._fingerprint, WEIGHT_VERSION: version, "adapter": adapter, "prompt": transfer.prompt}

    def _start_transfer(self, transfer: Transfer, spec: TransferSpec) -> Future[str | None]:
        assert transfer.scheduler.offloader is not None
        transfer.scheduler.move_pages()
        transfer.in_flight = transfer.scheduler.offloader.start_transfer(spec)
        return transfer.in_flight

    def _warn(self, transfer: Transfer, reason: str) -> None:
        """A peer that is down or misconfigured fails every request, so warnings are rate-limited."""
        if loud := time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + WARNING_SECONDS
        logger.log(
            logging.WARNING if loud else logging.DEBUG,
            "No KV transfer for bootstrap_room %d: %s.",
            transfer.room,
            reason,
        )
