"""Which rank does what. Ranks are numbered stage by stage, and within a stage lane by lane.

A lane is the ranks, in every stage, that attend to the same requests. There is one unless attention is data-parallel.
"""

from typing import NamedTuple

from headrace.contract.flags import Flags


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
