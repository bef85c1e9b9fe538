"""Parallel sizes (PP, DP attention, TP), a rank's coordinates, and its launch arguments.

Ranks are numbered by pipeline stage, then by DP-attention rank, then by attention TP rank. A DP-attention group is
the ranks, in every stage, that serve the same requests. Without DP attention there is only one.
"""

from typing import Any, NamedTuple

from msgspec import Struct

from headrace.config.server_args import Flags

LOOPBACK = "127.0.0.1"


class RankCoords(NamedTuple):
    pp_rank: int
    attn_dp_rank: int
    attn_tp_rank: int


class ParallelConfig(NamedTuple):
    pp_size: int = 1
    attn_dp_size: int = 1
    attn_tp_size: int = 1  # the ranks of one DP-attention group in one stage

    @classmethod
    def of(cls, flags: Flags) -> "ParallelConfig":
        return cls(flags.pp_size, flags.attn_dp_size, flags.tp_size // flags.attn_dp_size)

    @property
    def ranks(self) -> int:
        return self.pp_size * self.attn_dp_size * self.attn_tp_size

    def coords(self, rank: int) -> RankCoords:
        return RankCoords(*divmod(rank // self.attn_tp_size, self.attn_dp_size), rank % self.attn_tp_size)

    def attn_dp_group_ranks(self, attn_dp_rank: int) -> list[int]:
        """The global ranks of a DP-attention group. The first of them samples."""
        return [rank for rank in range(self.ranks) if self.coords(rank).attn_dp_rank == attn_dp_rank]


class RankArgs(Struct, frozen=True):
    """The launch arguments of a rank's process. It receives the rest from rank 0."""

    rank: int = 0
    ranks: int = 1
    host: str = LOOPBACK  # the rendezvous address
    port: int = 0
    timeout: float = 0.0  # seconds to wait at the rendezvous
    local_rank: int = 0  # within its node; selects the GPU
    local_ranks: int = 1
    own_flags: dict[str, Any] = {}  # flags that differ on its node, such as paths
    silence: int = 30  # seconds without a packet before another node counts as dead

    @classmethod
    def first(cls, flags: Flags, host: str, port: int) -> "RankArgs":
        silence = min(max(round(flags.watchdog_timeout / 10), 2), 3600)
        return cls(0, ParallelConfig.of(flags).ranks, host, port, flags.dist_timeout, silence=silence)
