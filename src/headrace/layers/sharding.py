"""A block is declared whole, and can then give up what other ranks will hold. One that does not is whole on each."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.distributed import Group, Mesh


class Split(NamedTuple):
    """Among how many ranks each kind of thing is divided."""

    shards: int
    dense: int
    expert_parts: int
    expert_shards: int

    @classmethod
    def of(cls, tp: int, attn_dp_size: int, expert_parts: int, whole_mlps: bool) -> "Split":
        return cls(tp // attn_dp_size, 1 if whole_mlps else tp // attn_dp_size, expert_parts, tp // expert_parts)


class ShardConstraint(NamedTuple):
    number: int
    what: str
    among: Literal["shards", "dense", "expert_parts", "expert_shards"] = "shards"
    repeats: bool = False  # where they are too few, several ranks have the same one

    def ranks(self, split: Split) -> int:
        ranks: int = getattr(split, self.among)
        return ranks

    def fits(self, split: Split) -> bool:
        return self.number % self.ranks(split) == 0 or (self.repeats and self.ranks(split) % self.number == 0)


class Shardable(Protocol):
    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        """What must come out even."""

    def shard(self, mesh: Mesh) -> None:
        """Before its weights have memory."""


class ShardSlice(NamedTuple):
    """What a rank holds of a stored tensor."""

    rows: Sequence[range]
    columns: range | None = None

    @property
    def height(self) -> int:
        return sum(map(len, self.rows))

    def rows_of(self, whole: Tensor) -> Tensor:
        first, *others = (whole[run.start : run.stop] for run in self.rows)
        return torch.cat([first, *others]) if others else first

    def columns_of(self, rows: Tensor) -> Tensor:
        return rows if self.columns is None else rows[:, self.columns.start : self.columns.stop]

    def of(self, whole: Tensor) -> Tensor:
        return self.columns_of(self.rows_of(whole))


class OwnHeads(NamedTuple):
    queries: range
    kv: range

    @classmethod
    def of(cls, group: Group, queries: int, kv: int) -> "OwnHeads":
        own = group.share(kv)
        return cls(group.share(queries), own if kv >= group.size else range(own.start, own.start + 1))


def head_shard_constraints(queries: int, kv: int) -> list[ShardConstraint]:
    return [ShardConstraint(queries, "attention heads"), ShardConstraint(kv, "KV heads", repeats=True)]


def stretch(run: range, size: int, offset: int = 0) -> range:
    """From a run of things of that size to their elements."""
    return range(offset + run.start * size, offset + run.stop * size)
