"""Pages outside the device: in the host's memory, and on their way from one engine's to another's."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Protocol

from msgspec import Struct

TransferPages = list[list[int]]
"""Host pages that are held for a transfer, by group and in the prompt's order."""


class HostCacheConfig(Struct, frozen=True):
    pages: tuple[int, ...]  # in each group's pool, numbered from 1
    step_pages: int  # of a prefix: so many may come back before a step that others wait for
    keeps: bool  # evicted pages are spilled to it; otherwise it holds only those in transit


class SwapOps(Struct, frozen=True):
    """For each group, the source of each destination. The effect is that of all spills, and then all loads."""

    spills: list[dict[int, int]]  # a device page for each host page
    loads: list[dict[int, int]]  # a host page for each device page


class TransferSpec(Struct, frozen=True):
    """Each rank of a lane connects to its like in the other engine, for this transfer alone."""

    host: str  # of the prefill server's store
    port: int
    ticket: str
    toward: str  # a rank listens only on the network that leads to this address
    sends: bool
    transfer_pages: TransferPages


class KVOffloader(Protocol):
    """A lane's host pages. Both methods only enqueue work, which takes its turn among the steps."""

    def move(self, moves: SwapOps) -> None: ...

    def ship(self, transfer_spec: TransferSpec) -> Future[str | None]:
        """It ends once the parcel is no longer touched, with the reason if it has failed."""


class Bootstrap(Struct, frozen=True):
    """Where a request meets its twin on the other server. Its samples have the same."""

    host: str
    port: int
    room: int
    prompt: str  # a digest of its tokens, its salt and its media


class Want(Struct, frozen=True, tag=True):
    """Pages from `first` up to `end`."""

    room: int
    terms: dict[str, str]  # all that the two sides must agree on, by name
    first: int
    end: int


class Offer(Struct, frozen=True, tag=True):
    """What is wanted is ready, as far as `end`."""

    room: int
    end: int
    ticket: str


class Accept(Struct, frozen=True, tag=True):
    """From here on, neither side backs out."""

    room: int
    address: str  # the sender's


class Quit(Struct, frozen=True, tag=True):
    room: int
    reason: str


BootstrapMessage = Want | Offer | Accept | Quit
PREFILL = "prefill"  # the name of that side's mailbox


class BootstrapChannel(Protocol):
    """A connection to the store of a prefill server, which has a mailbox for each side. Nothing here waits."""

    connected: bool
    address: str  # these two are known once it is
    own_address: str
    port: int
    failure: Exception | None  # a `RequestError` if that host is not allowed

    def send(self, mailbox: str, note: BootstrapMessage) -> None: ...

    def receive(self) -> Iterator[tuple[str, BootstrapMessage]]:
        """Each with its sender's mailbox."""

    def close(self) -> None: ...
