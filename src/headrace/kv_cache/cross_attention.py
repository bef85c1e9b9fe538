"""The cross-attention group's pages, which follow a request's encoder outputs and not its tokens.

A request gets them all on admission, and holds them until it ends or is preempted. Requests with equal items share
them, whatever their text. They never go to the host or to another engine, since a request that needs them brings the
encoder's output, from which one GEMM for each layer makes them again.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace.contract.cross_attention import EncoderSequence
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.radix_tree import Node


class EncoderPages(NamedTuple):
    """The pages that a request holds of one sequence. Until it is admitted, they are only the cached ones."""

    sequence: EncoderSequence
    pages: list[int]


class CrossAttentionManager:
    def __init__(self, pages: int, reuse: bool) -> None:
        self.pool = PagePool(0, pages)
        self._reuse = reuse
        self._root = Node(None, None, 1)  # with a child for each cached page, by its sequence's slices and its index

    def acquire(self, sequences: Sequence[EncoderSequence], position: int) -> list[EncoderPages]:
        """Holds the cached beginning of each sequence that a token from `position` on sees."""
        held = [EncoderPages(sequence, []) for sequence in sequences if position < sequence.read_until]
        for sequence, pages in held:
            while node := self._root.children.get((sequence.slices, len(pages))):
                pages.append(node.pages[0])
                self.pool.share(node.pages[0])
        return held

    def can_allocate(self, held: Sequence[EncoderPages]) -> bool:
        return sum(len(sequence.pages) - len(pages) for sequence, pages in held) <= self.pool.available

    def allocate(self, held: EncoderPages) -> None:
        """Adds the missing pages. They can be shared at once, since a step writes them before any of its rows reads."""
        for index in range(len(held.pages), len(held.sequence.pages)):
            held.pages.append(self.pool.allocate())
            if self._reuse:
                key = (held.sequence.slices, index)
                self.pool.insert(held.pages[-1], self._root.children.setdefault(key, Node(self._root, key, 1)))

    def release(self, held: Sequence[EncoderPages]) -> None:
        for _, pages in held:
            for page in reversed(pages):  # so that a sequence is evicted from its end
                self.pool.release(page)

    def flush(self) -> None:
        self.pool.evict_all()
        self._root = Node(None, None, 1)

    def audit(self, held: Iterable[EncoderPages]) -> None:
        self.pool.audit(page for _, pages in held for page in pages)
