"""The decode side. It brings what it lacks of a prompt into its host pages, and the request then has a prefix hit."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from headrace.cache import Node
from headrace.contract.errors import RequestError
from headrace.contract.messages import Finish, Submit
from headrace.contract.pages import PREFILL, Accept, Line, Offer, Parcel, Quit, Shipment, Want
from headrace.engine.handoff import Handoff, Room, Verdict, decided
from headrace.scheduler import Lanes

MOST_LINES = 256  # these two bound the threads that requests can start
MOST_SHIPMENTS = 32
NO_LINE = Finish(
    "abort", f"bootstrap_host: this server is waiting for {MOST_LINES} other prefill servers already.", 503
)


@dataclass(eq=False)
class Import:
    room: Room
    line: Line
    root: Node  # of the tree that the pages are wanted for
    offer: Offer | None = None


class Importer(Handoff):
    def __init__(
        self, lanes: Lanes, terms: Mapping[str, str], timeout: float, dial: Callable[[str, int], Line]
    ) -> None:
        super().__init__(lanes, terms, timeout)
        self._dial = dial
        self._lines: dict[tuple[str, int], Line] = {}
        self._awaited: dict[tuple[Line, int], Import] = {}  # by their rooms
        self._holding: list[Import] = []  # no longer awaited, but their parcels are still held
        self._shipments: list[Future[str | None]] = []

    def __bool__(self) -> bool:
        return bool(self._awaited or self._holding)

    def enter(self, submit: Submit) -> Verdict:
        assert submit.bootstrap is not None
        if (line := self._line(submit.bootstrap.host, submit.bootstrap.port)) is None:
            return decided(NO_LINE)
        if (entry := self._awaited.get((line, submit.bootstrap.room))) is None:
            if isinstance(room := self._open(submit), Finish):
                return decided(room)
            entry = self._awaited[line, room.number] = Import(room, line, room.cache.tree.root)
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
        self._shipments = [each for each in self._shipments if not each.done()]
        for entry in list(self._awaited.values()):
            self._await(entry)
        self._holding = [entry for entry in self._holding if self._holds(entry.room)]

    def parcels(self) -> list[Parcel]:
        return [entry.room.parcel for entry in (*self._awaited.values(), *self._holding) if entry.room.parcel]

    def close(self) -> None:
        for entry in list(self._awaited.values()):
            self._quit(entry, "the decode server is shutting down")
        for line in self._lines.values():
            line.close()

    def _line(self, host: str, port: int) -> Line | None:
        self._lines = lines = {key: line for key, line in self._lines.items() if line.failure is None}
        if (host, port) not in lines:
            if len(lines) == MOST_LINES:
                busy = {line for line, _ in self._awaited}
                if not (idle := [key for key, line in lines.items() if line.connected and line not in busy]):
                    return None
                lines.pop(idle[0]).close()
            lines[host, port] = self._dial(host, port)
        return lines[host, port]

    def _ask(self, entry: Import) -> None:
        room, request = entry.room, entry.room.request
        prefix = room.cache.match(request.tokens, request.salts, request.reusable)
        room.cache.release(room.cache.acquire(prefix, request.tokens, request.salts))  # so that it is evicted last
        room.pages = range(len(prefix), request.reusable // room.cache.page_size)
        entry.line.send(PREFILL, Want(room.number, self._terms_of(room), room.pages.start, room.pages.stop))

    def _await(self, entry: Import) -> None:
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
        elif entry.offer and room.parcel is None:
            self._accept(room, line, entry.offer)

    def _accept(self, room: Room, line: Line, offer: Offer) -> None:
        if len(self._shipments) < MOST_SHIPMENTS and room.parcels.fits_now(room.pages):
            room.parcel = room.parcels.reserve(room.pages)
            line.send(PREFILL, Accept(room.number, line.own_address))
            shipment = Shipment(line.address, line.port, offer.ticket, line.address, False, room.parcel)
            self._shipments.append(self._ship(room, shipment))

    def _land(self, entry: Import, failure: str | None) -> None:
        room = entry.room
        assert room.parcel is not None
        room.shipped = None
        if failure is None and entry.root is room.cache.tree.root:  # or else the weights may have changed
            room.parcels.unpack(room.parcel, room.request.tokens, room.request.salts, room.pages)
        else:
            room.release()
        self._end(entry, failure)

    def _quit(self, entry: Import, reason: str, warns: bool = True) -> None:
        if entry.room.shipped is None:
            entry.line.send(PREFILL, Quit(entry.room.number, reason))
        self._end(entry, reason if warns else None)

    def _end(self, entry: Import, failure: str | None) -> None:
        """Either way its requests go on, and compute whatever they do not find."""
        if failure:
            self._warn(entry.room, failure)
        entry.room.decide(entry.room.lane)
        self._holding.append(self._awaited.pop((entry.line, entry.room.number)))

    def _holds(self, room: Room) -> bool:
        """Pages that have landed are held until a request has taken them, or later ones could evict them."""
        if room.shipped is not None:
            holds = not room.shipped.done()
        else:
            scheduler = self._lanes.schedulers[room.lane]
            holds = bool(room.parcel and room.members) and not any(map(scheduler.has_begun, room.members))
        if not holds:
            room.release()
        return holds
