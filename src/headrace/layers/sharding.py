"""Tensor- and expert-parallel sharding. A block is declared whole and then sharded; otherwise it is replicated."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.distributed import Group, Mesh


class Split(NamedTuple):
    """The number of ranks that each kind of dimension is sharded over."""

    attn_tp_size: int
    dense_tp_size: int
    ep_size: int
    moe_tp_size: int

    @classmethod
    def of(cls, tp: int, attn_dp_size: int, ep_size: int, whole_mlps: bool) -> "Split":
        return cls(tp // attn_dp_size, 1 if whole_mlps else tp // attn_dp_size, ep_size, tp // ep_size)


class ShardConstraint(NamedTuple):
    """A dimension of size `number` that must divide evenly. `what` names it in the error message."""

    number: int
    what: str
    among: Literal["attn_tp_size", "dense_tp_size", "ep_size", "moe_tp_size"] = "attn_tp_size"
    repeats: bool = False  # it is replicated if there are more ranks than `number`, as KV heads are

    def ranks(self, split: Split) -> int:
        ranks: int = getattr(split, self.among)
        return ranks

    def fits(self, split: Split) -> bool:
        return self.number % self.ranks(split) == 0 or (self.repeats and self.ranks(split) % self.number == 0)


class Shardable(Protocol):
    @property
    def shard_constraints(self) -> Sequence[ShardConstraint]:
        """The dimensions that must divide evenly."""

    def shard(self, mesh: Mesh) -> None:
        """Keeps this rank's shard. It is called before the weights are allocated."""


class ShardSlice(NamedTuple):
    """The rows and columns of a checkpoint tensor that a rank holds."""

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
    """The query heads and KV heads that a rank holds."""

    queries: range
    kv: range

    @classmethod
    def of(cls, group: Group, queries: int, kv: int) -> "OwnHeads":
        own = group.share(kv)
        return cls(group.share(queries), own if kv >= group.size else range(own.start, own.start + 1))


def head_shard_constraints(queries: int, kv: int) -> list[ShardConstraint]:
    return [ShardConstraint(queries, "attention heads"), ShardConstraint(kv, "KV heads", repeats=True)]


def stretch(run: range, size: int, offset: int = 0) -> range:
    """Converts a range of items with `size` elements each, such as heads, to the range of their elements."""
    return range(offset + run.start * size, offset + run.stop * size)
