"""The decode side of PD disaggregation: receives missing pages into the host cache, where they make a prefix hit."""

import time
from collections.abc import Callable, Mapping, Sequence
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
from headrace.contract.messages import Finish
from headrace.engine.disaggregation.base import KVConnector, KVReady, Transfer, resolved
from headrace.engine.weight_version import WeightVersion
from headrace.errors import RequestError
from headrace.kv_cache import Node
from headrace.scheduler import Request, RequestStatus, Scheduler

MOST_CHANNELS = 256  # these two bound the threads that requests can start
MOST_TRANSFERS = 32
NO_CHANNEL = Finish(
    "abort", f"bootstrap_host: this server is waiting for {MOST_CHANNELS} other prefill servers already.", 503
)


@dataclass(eq=False)
class KVReceive:
    transfer: Transfer
    channel: BootstrapChannel
    root: Node  # of the radix tree when the pages were requested; a flush replaces it
    offer: Offer | None = None


class KVReceiver(KVConnector):
    def __init__(
        self,
        schedulers: Sequence[Scheduler],
        weight_version: WeightVersion,
        fingerprint: Mapping[str, str],
        timeout: float,
        connect: Callable[[str, int], BootstrapChannel],
    ) -> None:
        super().__init__(schedulers, weight_version, fingerprint, timeout)
        self._connect = connect
        self._channels: dict[tuple[str, int], BootstrapChannel] = {}
        self._awaited: dict[tuple[BootstrapChannel, int], KVReceive] = {}  # by channel and bootstrap_room
        self._holding: list[KVReceive] = []  # no longer awaited, but their host pages are still held
        self._in_flight: list[Future[str | None]] = []

    def __bool__(self) -> bool:
        return bool(self._awaited or self._holding)

    def enter(self, request: Request) -> KVReady:
        assert request.bootstrap is not None
        if (channel := self._channel(request.bootstrap.host, request.bootstrap.port)) is None:
            return resolved(NO_CHANNEL)
        if (entry := self._awaited.get((channel, request.bootstrap.room))) is None:
            if isinstance(transfer := self._open(request), Finish):
                return resolved(transfer)
            entry = self._awaited[channel, transfer.room] = KVReceive(transfer, channel, transfer.cache.tree.root)
            self._ask(entry)
        return self._join(entry.transfer, request)

    def advance(self) -> None:
        for channel in {channel for channel, _ in self._awaited}:
            for _, message in channel.receive():
                if (entry := self._awaited.get((channel, message.room))) is None:
                    continue
                if isinstance(message, Quit):
                    self._end(entry, message.reason)
                elif isinstance(message, Offer) and not entry.offer and message.end - 1 in entry.transfer.pages:
                    entry.offer, entry.transfer.pages = message, range(entry.transfer.pages.start, message.end)
        self._in_flight = [each for each in self._in_flight if not each.done()]
        for entry in list(self._awaited.values()):
            self._poll(entry)
        self._holding = [entry for entry in self._holding if self._still_holds(entry.transfer)]

    def pages_in_transfer(self) -> list[TransferPages]:
        return [
            entry.transfer.host_pages
            for entry in (*self._awaited.values(), *self._holding)
            if entry.transfer.host_pages
        ]

    def close(self) -> None:
        for entry in list(self._awaited.values()):
            self._quit(entry, "the decode server is shutting down")
        for channel in self._channels.values():
            channel.close()

    def _channel(self, host: str, port: int) -> BootstrapChannel | None:
        self._channels = channels = {key: channel for key, channel in self._channels.items() if channel.failure is None}
        if (host, port) not in channels:
            if len(channels) == MOST_CHANNELS:
                busy = {channel for channel, _ in self._awaited}
                if not (
                    idle := [key for key, channel in channels.items() if channel.connected and channel not in busy]
                ):
                    return None
                channels.pop(idle[0]).close()
            channels[host, port] = self._connect(host, port)
        return channels[host, port]

    def _ask(self, entry: KVReceive) -> None:
        transfer, request = entry.transfer, entry.transfer.request
        prefix = transfer.cache.match(request.tokens, request.salts, request.reusable)
        transfer.cache.release(
            transfer.cache.acquire(prefix, request.tokens, request.salts)
        )  # so that it is evicted last
        transfer.pages = range(len(prefix), request.reusable // transfer.cache.page_size)
        entry.channel.send(
            PREFILL, Want(transfer.room, self._fingerprint_of(transfer), transfer.pages.start, transfer.pages.stop)
        )

    def _poll(self, entry: KVReceive) -> None:
        transfer, channel = entry.transfer, entry.channel
        if transfer.in_flight and transfer.in_flight.done():
            self._on_received(entry, transfer.in_flight.result())
        elif isinstance(channel.failure, RequestError):
            transfer.resolve(Finish("abort", str(channel.failure), channel.failure.status))
            self._end(entry, None)
        elif channel.failure:
            self._end(entry, str(channel.failure))
        elif time.monotonic() > transfer.deadline:
            self._quit(entry, "the pages did not arrive within --disaggregation-timeout")
        elif not transfer.members:
            self._quit(entry, "the request was aborted", warns=False)
        elif not channel.connected:  # until then, its host may turn out not to be allowed
            return
        elif not transfer.pages:
            self._end(entry, None)
        elif not transfer.page_manager.could_fit(transfer.pages):
            self._quit(entry, "the decode server has too few host pages; raise --hicache-ratio")
        elif entry.offer and transfer.host_pages is None:
            self._accept(transfer, channel, entry.offer)

    def _accept(self, transfer: Transfer, channel: BootstrapChannel, offer: Offer) -> None:
        if len(self._in_flight) < MOST_TRANSFERS and transfer.page_manager.fits_now(transfer.pages):
            transfer.host_pages = transfer.page_manager.reserve(transfer.pages)
            channel.send(PREFILL, Accept(transfer.room, channel.own_address))
            spec = TransferSpec(
                channel.address, channel.port, offer.ticket, channel.address, False, transfer.host_pages
            )
            self._in_flight.append(self._start_transfer(transfer, spec))

    def _on_received(self, entry: KVReceive, failure: str | None) -> None:
        transfer = entry.transfer
        assert transfer.host_pages is not None
        transfer.in_flight = None
        if failure is None and entry.root is transfer.cache.tree.root:  # after a flush, the weights may have changed
            transfer.page_manager.unpack(
                transfer.host_pages, transfer.request.tokens, transfer.request.salts, transfer.pages
            )
        else:
            transfer.release()
        self._end(entry, failure)

    def _quit(self, entry: KVReceive, reason: str, warns: bool = True) -> None:
        if entry.transfer.in_flight is None:
            entry.channel.send(PREFILL, Quit(entry.transfer.room, reason))
        self._end(entry, reason if warns else None)

    def _end(self, entry: KVReceive, failure: str | None) -> None:
        """Succeeded or failed, the transfer's requests go on, and compute whatever is not cached."""
        if failure:
            self._warn(entry.transfer, failure)
        entry.transfer.resolve(entry.transfer.attn_dp_rank)
        self._holding.append(self._awaited.pop((entry.channel, entry.transfer.room)))

    def _still_holds(self, transfer: Transfer) -> bool:
        """Received pages are held until a request has acquired them, or later transfers could evict them."""
        if transfer.in_flight is not None:
            holds = not transfer.in_flight.done()
        else:
            statuses = {member.status for member in transfer.members.values()}
            acquired = RequestStatus.RUNNING in statuses or RequestStatus.PREEMPTED in statuses
            holds = bool(transfer.host_pages and transfer.members) and not acquired
        if not holds:
            transfer.release()
        return holds
