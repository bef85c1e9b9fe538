"""The decode side. It brings what it lacks of a prompt into its host pages, and the request then has a prefix hit."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from headrace.contract.kv_transfer import (
    PREFILL,
    Accept,
    BootstrapChannel,
    Offer,
    Quit,
    TransferPages,
    TransferSpec,
    Want,
)
from headrace.contract.messages import EngineRequest, Finish
from headrace.engine.disaggregation.base import KVConnector, KVReady, Transfer, decided
from headrace.errors import RequestError
from headrace.kv_cache import Node
from headrace.scheduler import DPScheduler

MOST_LINES = 256  # these two bound the threads that requests can start
MOST_TRANSFERS = 32
NO_LINE = Finish(
    "abort", f"bootstrap_host: this server is waiting for {MOST_LINES} other prefill servers already.", 503
)


@dataclass(eq=False)
class KVReceive:
    room: Transfer
    line: BootstrapChannel
    root: Node  # of the tree that the pages are wanted for
    offer: Offer | None = None


class KVReceiver(KVConnector):
    def __init__(
        self,
        scheduler: DPScheduler,
        terms: Mapping[str, str],
        timeout: float,
        dial: Callable[[str, int], BootstrapChannel],
    ) -> None:
        super().__init__(scheduler, terms, timeout)
        self._dial = dial
        self._lines: dict[tuple[str, int], BootstrapChannel] = {}
        self._awaited: dict[tuple[BootstrapChannel, int], KVReceive] = {}  # by their rooms
        self._holding: list[KVReceive] = []  # no longer awaited, but their parcels are still held
        self._transfer_specs: list[Future[str | None]] = []

    def __bool__(self) -> bool:
        return bool(self._awaited or self._holding)

    def enter(self, submit: EngineRequest) -> KVReady:
        assert submit.bootstrap is not None
        if (line := self._line(submit.bootstrap.host, submit.bootstrap.port)) is None:
            return decided(NO_LINE)
        if (entry := self._awaited.get((line, submit.bootstrap.room))) is None:
            if isinstance(room := self._open(submit), Finish):
                return decided(room)
            entry = self._awaited[line, room.number] = KVReceive(room, line, room.cache.tree.root)
            self._ask(entry)
        return self._join(entry.room, submit)

    def advance(self) -> None:
        for line in {line for line, _ in self._awaited}:
            for _, note in line.receive():
                if (entry := self._awaited.get((line, note.room))) is None:
                    continue
                if isinstance(note, Quit):
                    self._end(entry, note.reason)
                elif isinstance(note, Offer) and not entry.offer and note.end - 1 in entry.room.pages:
                    entry.offer, entry.room.pages = note, range(entry.room.pages.start, note.end)
        self._transfer_specs = [each for each in self._transfer_specs if not each.done()]
        for entry in list(self._awaited.values()):
            self._await(entry)
        self._holding = [entry for entry in self._holding if self._holds(entry.room)]

    def parcels(self) -> list[TransferPages]:
        return [
            entry.room.transfer_pages
            for entry in (*self._awaited.values(), *self._holding)
            if entry.room.transfer_pages
        ]

    def close(self) -> None:
        for entry in list(self._awaited.values()):
            self._quit(entry, "the decode server is shutting down")
        for line in self._lines.values():
            line.close()

    def _line(self, host: str, port: int) -> BootstrapChannel | None:
        self._lines = lines = {key: line for key, line in self._lines.items() if line.failure is None}
        if (host, port) not in lines:
            if len(lines) == MOST_LINES:
                busy = {line for line, _ in self._awaited}
                if not (idle := [key for key, line in lines.items() if line.connected and line not in busy]):
                    return None
                lines.pop(idle[0]).close()
            lines[host, port] = self._dial(host, port)
        return lines[host, port]

    def _ask(self, entry: KVReceive) -> None:
        room, request = entry.room, entry.room.request
        prefix = room.cache.match(request.tokens, request.salts, request.reusable)
        room.cache.release(room.cache.acquire(prefix, request.tokens, request.salts))  # so that it is evicted last
        room.pages = range(len(prefix), request.reusable // room.cache.page_size)
        entry.line.send(PREFILL, Want(room.number, self._terms_of(room), room.pages.start, room.pages.stop))

    def _await(self, entry: KVReceive) -> None:
        room, line = entry.room, entry.line
        if room.shipped and room.shipped.done():
            self._land(entry, room.shipped.result())
        elif isinstance(line.failure, RequestError):
            room.decide(Finish("abort", str(line.failure), line.failure.status))
            self._end(entry, None)
        elif line.failure:
            self._end(entry, str(line.failure))
        elif time.monotonic() > room.deadline:
            self._quit(entry, "they did not arrive within --disaggregation-timeout")
        elif not room.members:
            self._quit(entry, "the request was aborted", warns=False)
        elif not line.connected:  # until then, its host may turn out not to be allowed
            return
        elif not room.pages:
            self._end(entry, None)
        elif not room.parcels.could_fit(room.pages):
            self._quit(entry, "the decode server has too few host pages; raise --hicache-ratio")
        elif entry.offer and room.transfer_pages is None:
            self._accept(room, line, entry.offer)

    def _accept(self, room: Transfer, line: BootstrapChannel, offer: Offer) -> None:
        if len(self._transfer_specs) < MOST_TRANSFERS and room.parcels.fits_now(room.pages):
            room.transfer_pages = room.parcels.reserve(room.pages)
            line.send(PREFILL, Accept(room.number, line.own_address))
            transfer_spec = TransferSpec(
                line.address, line.port, offer.ticket, line.address, False, room.transfer_pages
            )
            self._transfer_specs.append(self._ship(room, transfer_spec))

    def _land(self, entry: KVReceive, failure: str | None) -> None:
        room = entry.room
        assert room.transfer_pages is not None
        room.shipped = None
        if failure is None and entry.root is room.cache.tree.root:  # or else the weights may have changed
            room.parcels.unpack(room.transfer_pages, room.request.tokens, room.request.salts, room.pages)
        else:
            room.release()
        self._end(entry, failure)

    def _quit(self, entry: KVReceive, reason: str, warns: bool = True) -> None:
        if entry.room.shipped is None:
            entry.line.send(PREFILL, Quit(entry.room.number, reason))
        self._end(entry, reason if warns else None)

    def _end(self, entry: KVReceive, failure: str | None) -> None:
        """Either way its requests go on, and compute whatever they do not find."""
        if failure:
            self._warn(entry.room, failure)
        entry.room.decide(entry.room.attn_dp_rank)
        self._holding.append(self._awaited.pop((entry.line, entry.room.number)))

    def _holds(self, room: Transfer) -> bool:
        """Pages that have landed are held until a request has taken them, or later ones could evict them."""
        if room.shipped is not None:
            holds = not room.shipped.done()
        else:
            scheduler = self._scheduler.schedulers[room.attn_dp_rank]
            holds = bool(room.transfer_pages and room.members) and not any(map(scheduler.has_begun, room.members))
        if not holds:
            room.release()
        return holds
