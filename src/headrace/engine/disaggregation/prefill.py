"""The prefill side of PD disaggregation: computes a prompt once its pages are wanted, and sends them from the host."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace.contract.kv_transfer import Accept, BootstrapChannel, Offer, Quit, TransferPages, TransferSpec, Want
from headrace.contract.messages import Finish
from headrace.engine.disaggregation.base import KVConnector, KVReady, Transfer, resolved
from headrace.engine.weight_version import WeightVersion
from headrace.scheduler import Request, Scheduler

NOTHING_WANTED = Finish("length")


@dataclass(eq=False)
class KVSend:
    """The request and the decode side's messages may arrive in either order."""

    deadline: float
    transfer: Transfer | None = None
    peer: str = ""  # the name of its message queue
    want: Want | None = None
    ticket: str = ""
    peer_quit: str | None = None  # the reason
    own_quit: str | None = None


class KVSender(KVConnector):
    def __init__(
        self,
        schedulers: Sequence[Scheduler],
        weight_version: WeightVersion,
        fingerprint: Mapping[str, str],
        timeout: float,
        channel: BootstrapChannel,
        local: bool,
    ) -> None:
        """If `local`, it listens only on the channel's own address."""
        super().__init__(schedulers, weight_version, fingerprint, timeout)
        self._channel = channel
        self._local = local
        self._sends: dict[int, KVSend] = {}  # by bootstrap_room
        self._sending: list[Transfer] = []  # their pages are being sent

    def __bool__(self) -> bool:
        return bool(self._sends or self._sending)

    def enter(self, request: Request) -> KVReady:
        assert request.bootstrap is not None
        entry = self._sends.get(room := request.bootstrap.room)
        if entry is None or entry.transfer is None:
            if isinstance(transfer := self._open(request), Finish):
                return resolved(transfer)
            if entry is None or entry.own_quit:  # an earlier request used that room
                entry = self._sends[room] = KVSend(transfer.deadline)
            entry.transfer, entry.deadline = transfer, transfer.deadline
        return self._join(entry.transfer, request)

    def advance(self) -> None:
        for peer, message in self._channel.receive():
            entry = self._sends.get(message.room)
            if isinstance(message, Want):
                self._on_want(entry, peer, message)
            elif entry and entry.peer == peer and isinstance(message, Quit):
                entry.peer_quit = message.reason
            elif (
                entry
                and entry.peer == peer
                and isinstance(message, Accept)
                and entry.transfer
                and entry.transfer.host_pages
            ):
                route = (self._channel.address, self._channel.port, entry.ticket)
                toward = self._channel.address if self._local else message.address
                self._start_transfer(entry.transfer, TransferSpec(*route, toward, True, entry.transfer.host_pages))
                self._sending.append(entry.transfer)
                del self._sends[message.room]
        self._sends = {room: entry for room, entry in self._sends.items() if self._poll(room, entry)}
        self._sending = list(filter(self._is_sending, self._sending))

    def pages_in_transfer(self) -> list[TransferPages]:
        transfers = [*(entry.transfer for entry in self._sends.values()), *self._sending]
        return [transfer.host_pages for transfer in transfers if transfer and transfer.host_pages]

    def close(self) -> None:
        self._channel.close()

    def _on_want(self, entry: KVSend | None, peer: str, want: Want) -> None:
        if entry and entry.transfer and entry.want:
            self._channel.send(peer, Quit(want.room, "the bootstrap_room is in use"))
            return
        if entry is None or entry.want:
            entry = self._sends[want.room] = KVSend(time.monotonic() + self._timeout)
        entry.peer, entry.want = peer, want

    def _poll(self, room: int, entry: KVSend) -> bool:
        late = time.monotonic() > entry.deadline
        if transfer := entry.transfer:
            if entry.peer_quit:
                self._end(transfer, Finish("abort", f"The decode server wants no pages: {entry.peer_quit}."))
                return False
            if entry.want and entry.want.first >= entry.want.end:
                self._end(transfer, NOTHING_WANTED)
                return False
            entry.own_quit = "the prefill server's --disaggregation-timeout has passed" if late else self._work(entry)
            if entry.own_quit:
                self._warn(transfer, entry.own_quit)
                self._end(transfer, Finish("abort", f"No pages are sent: {entry.own_quit}."))
                entry.transfer = None
        if entry.own_quit and entry.want:
            self._channel.send(entry.peer, Quit(room, entry.own_quit))
            return False
        return not late

    def _work(self, entry: KVSend) -> str | None:
        """Advances one transfer. Returns a reason if this side must quit."""
        transfer, want = entry.transfer, entry.want
        assert transfer is not None
        if transfer.host_pages is not None:
            return None
        if not (transfer.kv_ready.done() or transfer.members):
            return "the prefill server's request was aborted"
        if want is None:
            return None
        if transfer.kv_ready.done() and transfer.members:  # it is being computed
            return None
        fingerprint = self._fingerprint_of(transfer)
        if differing := [name for name, own in fingerprint.items() if want.fingerprint.get(name) != own]:
            return f"the two servers differ in {', '.join(differing)}"
        if not transfer.kv_ready.done():
            transfer.resolve(transfer.attn_dp_rank)
            return None
        return self._offer(entry, transfer, want)

    def _offer(self, entry: KVSend, transfer: Transfer, want: Want) -> str | None:
        request = transfer.request
        prefix = transfer.cache.match(
            request.tokens, request.salts, min(request.reusable, want.end * transfer.cache.page_size)
        )
        if not (pages := range(max(0, want.first), len(prefix))):
            return "the prefill server's request was aborted, or its pages were evicted"
        if not transfer.page_manager.could_fit(pages):
            return "the prefill server has too few host pages; raise --hicache-ratio"
        if transfer.page_manager.fits_now(pages):
            transfer.host_pages, entry.ticket = transfer.page_manager.pack(prefix, pages), uuid.uuid4().hex
            transfer.scheduler.move_pages()
            self._channel.send(entry.peer, Offer(transfer.room, pages.stop, entry.ticket))
        return None

    def _end(self, transfer: Transfer, finish: Finish) -> None:
        transfer.resolve(finish)
        transfer.release()
        for member in transfer.members.values():
            transfer.scheduler.abort(member, finish)

    def _is_sending(self, transfer: Transfer) -> bool:
        assert transfer.in_flight is not None
        if not transfer.in_flight.done():
            return True
        if failure := transfer.in_flight.result():
            self._warn(transfer, failure)
        transfer.release()
        return False
