"""KV transfer types: offloading pages to host memory (hierarchical cache), and PD disaggregation."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Protocol

from msgspec import Struct

TransferPages = list[list[int]]
"""Host pages that are held for a transfer, by group and in the prompt's order."""


class HostCacheConfig(Struct, frozen=True):
    pages: tuple[int, ...]  # in each group's pool, numbered from 1
    step_pages: int  # the most prefix pages to load before a step, while other requests decode
    keeps: bool  # evicted pages are offloaded to it; otherwise it only stages transfers


class SwapOps(Struct, frozen=True):
    """Page copies for each group, as {destination: source}. All offloads take effect before any load."""

    offloads: list[dict[int, int]]  # {host page: device page}
    loads: list[dict[int, int]]  # {device page: host page}


class TransferSpec(Struct, frozen=True):
    """One KV transfer. Each rank of a DP-attention group connects to its peer in the other engine, for this alone."""

    host: str  # of the prefill server's store
    port: int
    ticket: str  # identifies the transfer in that store
    toward: str  # a rank listens only on the network that leads to this address
    sends: bool
    transfer_pages: TransferPages


class KVOffloader(Protocol):
    """The host pages of a DP-attention rank. Both methods only enqueue work, which runs in order with the steps."""

    def move(self, moves: SwapOps) -> None: ...

    def start_transfer(self, transfer_spec: TransferSpec) -> Future[str | None]:
        """The future resolves once the pages are no longer in use: to None, or to the reason for a failure."""


class Bootstrap(Struct, frozen=True):
    """A request's bootstrap info, which pairs it with its copy on the other server. All its samples share it."""

    host: str
    port: int
    room: int
    prompt: str  # a digest of its tokens, its salt and its media


class Want(Struct, frozen=True, tag=True):
    """Decode to prefill: asks for the pages from `first` up to `end`."""

    room: int
    fingerprint: dict[str, str]  # everything that the two sides must agree on, by name
    first: int
    end: int


class Offer(Struct, frozen=True, tag=True):
    """Prefill to decode: the wanted pages are ready, up to `end`."""

    room: int
    end: int
    ticket: str


class Accept(Struct, frozen=True, tag=True):
    """Decode to prefill: start the transfer. After this, neither side may quit."""

    room: int
    address: str  # the sender's


class Quit(Struct, frozen=True, tag=True):
    room: int
    reason: str


BootstrapMessage = Want | Offer | Accept | Quit
PREFILL = "prefill"  # the name of the prefill side's queue


class BootstrapChannel(Protocol):
    """A non-blocking connection to a prefill server's bootstrap store, which has a message queue for each side."""

    connected: bool
    address: str  # this and `own_address` are known once connected
    own_address: str
    port: int
    failure: Exception | None  # a `RequestError` if that host is not allowed

    def send(self, queue: str, message: BootstrapMessage, /) -> None: ...

    def receive(self) -> Iterator[tuple[str, BootstrapMessage]]:
        """The messages that have arrived, each with the name of its sender's queue."""

    def close(self) -> None: ...
