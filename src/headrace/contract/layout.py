"""Which rank does what. Ranks are numbered stage by stage, and within a stage lane by lane.

A lane is the ranks, in every stage, that attend to the same requests. There is one unless attention is data-parallel.
"""

import socket
from typing import Any, NamedTuple

from msgspec import Struct

from headrace.contract.flags import Flags

LOOPBACK = "127.0.0.1"


class Place(NamedTuple):
    stage: int
    lane: int
    shard: int


class Layout(NamedTuple):
    stages: int = 1
    lanes: int = 1
    shards: int = 1  # ranks of one lane in one stage

    @classmethod
    def of(cls, flags: Flags) -> "Layout":
        return cls(flags.pp_size, flags.attn_dp_size, flags.tp_size // flags.attn_dp_size)

    @property
    def ranks(self) -> int:
        return self.stages * self.lanes * self.shards

    def place(self, rank: int) -> Place:
        return Place(*divmod(rank // self.shards, self.lanes), rank % self.shards)

    def lane_ranks(self, lane: int) -> list[int]:
        """The first of them samples."""
        return [rank for rank in range(self.ranks) if self.place(rank).lane == lane]


class Seat(Struct, frozen=True):
    """What a rank's process is started with. It hears the rest from rank 0."""

    rank: int = 0
    ranks: int = 1
    host: str = LOOPBACK  # where they meet
    port: int = 0
    timeout: float = 0.0  # for that
    local_rank: int = 0  # among those on its machine, which decides its GPU
    local_ranks: int = 1
    own_flags: dict[str, Any] = {}  # that differ on its machine, such as paths

    def own_address(self) -> str:
        """On the network that leads to the meeting. No packet is sent to find it."""
        family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
