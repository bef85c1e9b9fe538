"""The prefill side. It computes a prompt once it knows that pages are wanted, and sends those from the host."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from headrace.contract.kv_transfer import Accept, BootstrapChannel, Offer, Quit, TransferPages, TransferSpec, Want
from headrace.contract.messages import EngineRequest, Finish
from headrace.engine.disaggregation.base import KVConnector, KVReady, Transfer, decided
from headrace.scheduler import DPScheduler

NOTHING_WANTED = Finish("length")


@dataclass(eq=False)
class KVSend:
    """The request and the decode side's notes may come in either order."""

    deadline: float
    room: Transfer | None = None
    peer: str = ""  # its mailbox
    want: Want | None = None
    ticket: str = ""
    peer_quit: str | None = None  # why
    own_quit: str | None = None


class KVSender(KVConnector):
    def __init__(
        self, scheduler: DPScheduler, terms: Mapping[str, str], timeout: float, line: BootstrapChannel, local: bool
    ) -> None:
        """If it is `local`, it listens only on the line's own address."""
        super().__init__(scheduler, terms, timeout)
        self._line = line
        self._local = local
        self._exports: dict[int, KVSend] = {}  # by room
        self._leaving: list[Transfer] = []  # their pages are on the wire

    def __bool__(self) -> bool:
        return bool(self._exports or self._leaving)

    def enter(self, submit: EngineRequest) -> KVReady:
        assert submit.bootstrap is not None
        entry = self._exports.get(number := submit.bootstrap.room)
        if entry is None or entry.room is None:
            if isinstance(room := self._open(submit), Finish):
                return decided(room)
            if entry is None or entry.own_quit:  # an earlier request had that number
                entry = self._exports[number] = KVSend(room.deadline)
            entry.room, entry.deadline = room, room.deadline
        return self._join(entry.room, submit)

    def advance(self) -> None:
        for peer, note in self._line.receive():
            entry = self._exports.get(note.room)
            if isinstance(note, Want):
                self._note_want(entry, peer, note)
            elif entry and entry.peer == peer and isinstance(note, Quit):
                entry.peer_quit = note.reason
            elif entry and entry.peer == peer and isinstance(note, Accept) and entry.room and entry.room.transfer_pages:
                route = (self._line.address, self._line.port, entry.ticket)
                toward = self._line.address if self._local else note.address
                self._ship(entry.room, TransferSpec(*route, toward, True, entry.room.transfer_pages))
                self._leaving.append(entry.room)
                del self._exports[note.room]
        self._exports = {number: entry for number, entry in self._exports.items() if self._goes_on(number, entry)}
        self._leaving = list(filter(self._is_underway, self._leaving))

    def parcels(self) -> list[TransferPages]:
        rooms = [*(entry.room for entry in self._exports.values()), *self._leaving]
        return [room.transfer_pages for room in rooms if room and room.transfer_pages]

    def close(self) -> None:
        self._line.close()

    def _note_want(self, entry: KVSend | None, peer: str, want: Want) -> None:
        if entry and entry.room and entry.want:
            self._line.send(peer, Quit(want.room, "the room is in use"))
            return
        if entry is None or entry.want:
            entry = self._exports[want.room] = KVSend(time.monotonic() + self._timeout)
        entry.peer, entry.want = peer, want

    def _goes_on(self, number: int, entry: KVSend) -> bool:
        late = time.monotonic() > entry.deadline
        if room := entry.room:
            if entry.peer_quit:
                self._end(room, Finish("abort", f"The decode server wants no pages: {entry.peer_quit}."))
                return False
            if entry.want and entry.want.first >= entry.want.end:
                self._end(room, NOTHING_WANTED)
                return False
            entry.own_quit = "the prefill server's --disaggregation-timeout has passed" if late else self._work(entry)
            if entry.own_quit:
                self._warn(room, entry.own_quit)
                self._end(room, Finish("abort", f"No pages are sent: {entry.own_quit}."))
                entry.room = None
        if entry.own_quit and entry.want:
            self._line.send(entry.peer, Quit(number, entry.own_quit))
            return False
        return not late

    def _work(self, entry: KVSend) -> str | None:
        """Returns the reason if it must quit."""
        room, want = entry.room, entry.want
        assert room is not None
        if room.transfer_pages is not None:
            return None
        if not (room.verdict.done() or room.members):
            return "the prefill server's request was aborted"
        if want is None:
            return None
        if room.verdict.done() and room.members:  # it is being computed
            return None
        if differing := [name for name, own in self._terms_of(room).items() if want.terms.get(name) != own]:
            return f"the two servers differ in {', '.join(differing)}"
        if not room.verdict.done():
            room.decide(room.attn_dp_rank)
            return None
        return self._offer(entry, room, want)

    def _offer(self, entry: KVSend, room: Transfer, want: Want) -> str | None:
        request = room.request
        prefix = room.cache.match(request.tokens, request.salts, min(request.reusable, want.end * room.cache.page_size))
        if not (pages := range(max(0, want.first), len(prefix))):
            return "the prefill server's request was aborted, or its pages were evicted"
        if not room.parcels.could_fit(pages):
            return "the prefill server has too few host pages; raise --hicache-ratio"
        if room.parcels.fits_now(pages):
            room.transfer_pages, entry.ticket = room.parcels.pack(prefix, pages), uuid.uuid4().hex
            self._scheduler.move_pages()
            self._line.send(entry.peer, Offer(room.number, pages.stop, entry.ticket))
        return None

    def _end(self, room: Transfer, finish: Finish) -> None:
        room.decide(finish)
        room.release()
        for member in room.members:
            self._scheduler.abort(member, finish)

    def _is_underway(self, room: Transfer) -> bool:
        assert room.shipped is not None
        if not room.shipped.done():
            return True
        if failure := room.shipped.result():
            self._warn(room, failure)
        room.release()
        return False
