"""Cascade attention: groups decoding rows by shared prefix, so that attention reads each prefix once.

Two requests that hold the same page at some index have the same tokens up to there. So no token is ever compared.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from headrace.contract.kv_cache import EngineLimits, FullGroup
from headrace.contract.step import SharedPrefix
from headrace.scheduler.batch import Allocation, BatchBuilder
from headrace.scheduler.request import Request

SHORTEST = 128  # tokens in a shared prefix
LEAST_SAVING = 4096  # key reads saved; fewer would not pay for merging the prefix's result into each row
DEEPEST = 8  # levels of branching to search, which bounds the time


class Member(NamedTuple):
    row: int
    pages: list[int]  # in a full-attention group
    reach: int  # how many of those pages surely lie before the row's new tokens


class CascadeGroups:
    """Most steps have the same rows as the one before, so the last result is cached."""

    def __init__(self, capacity: EngineLimits) -> None:
        self._page_size = capacity.page_size
        self._whole_group = capacity.groups.index(FullGroup()) if FullGroup() in capacity.groups else None
        self._allocations: list[Allocation | None] = []
        self._groups: list[SharedPrefix] = []

    def groups(self, builder: BatchBuilder, running: Mapping[Request, Allocation]) -> list[SharedPrefix]:
        if self._whole_group is None or len(builder.requests) < 2:
            return []
        columns = zip(builder.requests, builder.query_lens, builder.samples, strict=True)
        allocations = [running[request] if count == samples else None for request, count, samples in columns]
        if allocations != self._allocations:
            members = [
                Member(
                    row, allocation.request_pages.pages[self._whole_group], (len(request.tokens) - 1) // self._page_size
                )
                for row, (request, allocation) in enumerate(zip(builder.requests, allocations, strict=True))
                if allocation
            ]
            self._allocations, self._groups = allocations, _find_shared(members, self._page_size)
        return self._groups


def _find_shared(members: Sequence[Member], page_size: int) -> list[SharedPrefix]:
    """A row can be in one group. Where prefixes nest, this picks the levels that save the most."""

    def below(members: Sequence[Member], index: int, depth: int) -> list[SharedPrefix]:
        """The best groups among those that also share the page at `index`."""
        branches = defaultdict(list)
        for member in members:
            if member.reach > index:
                branches[member.pages[index]].append(member)
        found: list[SharedPrefix] = []
        for branch in branches.values():
            if len(branch) > 1:
                common = _common_pages(branch, index + 1)
                whole = [SharedPrefix([member.row for member in branch], common * page_size)]
                best = max(whole, below(branch, common, depth + 1) if depth < DEEPEST else [], key=_saving)
                if _saving(best) >= LEAST_SAVING:
                    found += best
        return found

    return below(members, -(-SHORTEST // page_size) - 1, depth=1)


def _common_pages(members: Sequence[Member], known: int) -> int:
    common = min(member.reach for member in members)
    first = members[0].pages
    for _, pages, _ in members:
        if pages[common - 1] != first[common - 1]:
            common = bisect_left(range(common), True, lo=known, key=lambda at: pages[at] != first[at])
    return common


def _saving(groups: Sequence[SharedPrefix]) -> int:
    return sum((len(group.rows) - 1) * group.length for group in groups)
