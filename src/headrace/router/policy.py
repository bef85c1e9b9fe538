"""Load balancing policies: round robin and cache-aware. A prompt is bytes, of token ids (--dp) or of text (router)."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping
from itertools import count
from typing import Generic, NamedTuple, TypeVar

Worker = TypeVar("Worker", bound=Hashable)

MIN_BLOCK_BYTES = 64  # bytes: a page of ids, and about as many tokens of text
BLOCK_GROWTH = 64  # a block is this share of all before it, so even a megabyte has only hundreds
MAX_BLOCKS = 1 << 17  # for each worker
HOT_PREFIX_FACTOR = 2  # a prefix is worth copying once what has branched off it is this many times its length


class Balance(NamedTuple):
    """A worker is overloaded if it exceeds the least loaded one both by so many requests and by that factor."""

    requests: int = 8
    factor: float = 1.5


class PrefixBlock(NamedTuple):
    key: int  # of all bytes up to its end
    end: int


class RoundRobin(Generic[Worker]):
    def __init__(self) -> None:
        self._clock = count(1)
        self._last_chosen: dict[Worker, int] = defaultdict(int)

    def choose(self, prompt: bytes, loads: Mapping[Worker, int]) -> Worker:
        """`loads` has the workers that may be chosen, each with its unfinished requests."""
        worker = min(loads, key=self._last_chosen.__getitem__)
        self._last_chosen[worker] = next(self._clock)
        return worker


class CacheAware(RoundRobin[Worker]):
    """Of the workers that are not overloaded, the one that was sent the longest prefix. Ties go by load, then in turn.

    It never learns of evictions or restarts. That does no harm: if the worker has lost a prefix, any other is as cold.
    """

    def __init__(self, balance: Balance) -> None:
        super().__init__()
        self._balance = balance
        # By key, the least recently used first: how many bytes have branched off at that block's end.
        self._sent: dict[Worker, OrderedDict[int, int]] = defaultdict(OrderedDict)

    def choose(self, prompt: bytes, loads: Mapping[Worker, int]) -> Worker:
        blocks, min_load = _blocks(prompt), min(loads.values())
        max_load = max(min_load + self._balance.requests, min_load * self._balance.factor)
        depths = {worker: self._match_length(worker, blocks) for worker, load in loads.items() if load <= max_load}
        deepest = max(depths.values())
        holders = [worker for worker, depth in depths.items() if depth == deepest]
        if deepest and any(self._is_hot(worker, blocks[deepest - 1]) for worker in holders):
            holders = list(depths)  # or one system prompt would pull every conversation to one cache
        lightest = min(loads[worker] for worker in holders)
        tied = {worker: lightest for worker in holders if loads[worker] == lightest}
        worker = super().choose(prompt, tied) if len(holders) > 1 else holders[0]
        self._insert(worker, blocks, depths[worker])
        return worker

    def _match_length(self, worker: Worker, blocks: list[PrefixBlock]) -> int:
        sent = self._sent[worker]
        return next((depth for depth, block in enumerate(blocks) if block.key not in sent), len(blocks))

    def _is_hot(self, worker: Worker, block: PrefixBlock) -> bool:
        return self._sent[worker][block.key] >= HOT_PREFIX_FACTOR * block.end

    def _insert(self, worker: Worker, blocks: list[PrefixBlock], depth: int) -> None:
        sent = self._sent[worker]
        if depth:
            sent[blocks[depth - 1].key] += blocks[-1].end - blocks[depth - 1].end
        for block in reversed(blocks):  # so that the end of a prompt is forgotten first
            sent.setdefault(block.key, 0)
            sent.move_to_end(block.key)
        while len(sent) > MAX_BLOCKS:
            sent.popitem(last=False)


def _blocks(prompt: bytes) -> list[PrefixBlock]:
    """The prompt's full blocks. A conversation's next turn would fill a partial one differently."""
    blocks: list[PrefixBlock] = []
    key = start = 0
    while (end := start + max(MIN_BLOCK_BYTES, start // BLOCK_GROWTH)) <= len(prompt):
        key = hash((key, prompt[start:end]))
        blocks.append(PrefixBlock(key, end))
        start = end
    return blocks
