"""Copies of pages in the host's memory. They hang in the same tree, as if each group had a twin."""

from headrace.contract.kv_cache import NULL_PAGE
from headrace.contract.kv_transfer import HostCacheConfig, SwapOps, TransferPages
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.radix_tree import Node


class HostCache:
    def __init__(self, room: HostCacheConfig) -> None:
        self.room = room
        self._groups = len(room.pages)
        self.pools = [PagePool(self._groups + group, size) for group, size in enumerate(room.pages)]
        self._moves = self._no_moves()
        self._read: list[tuple[int, int]] = []  # held for those loads, since spills come first

    def copy_of(self, group: int, node: Node) -> int:
        return node.pages[self._groups + group]

    def hold(self, group: int, node: Node) -> int:
        """The node's copy, which is made if there is none. It is the null page if there is no room either."""
        pool = self.pools[group]
        if copy := self.copy_of(group, node):
            pool.share(copy)
        elif pool.available:
            pool.publish(copy := pool.allocate(), node)
            self._moves.spills[group][copy] = node.pages[group]
        return copy

    def offload(self, group: int, node: Node) -> None:
        """The device is about to lose its page."""
        if (copy := self.hold(group, node)) != NULL_PAGE:
            self.pools[group].release(copy)

    def load(self, group: int, node: Node) -> None:
        """Fills the node's page on the device."""
        copy = self._moves.loads[group][node.pages[group]] = self.hold(group, node)
        self._read.append((group, copy))

    def release(self, transfer_pages: TransferPages) -> None:
        for pool, copies in zip(self.pools, transfer_pages, strict=True):
            for copy in reversed(copies):
                pool.release(copy)
        self._trim()

    def take_moves(self) -> SwapOps | None:
        """They must reach the device before the step that has been planned since."""
        if not (self._read or any(self._moves.spills)):
            return None
        while self._read:
            group, copy = self._read.pop()
            self.pools[group].release(copy, spent=True)  # the device has it too, so it is the first to give way
        self._trim()
        moves, self._moves = self._moves, self._no_moves()
        return moves

    def _trim(self) -> None:
        for pool in () if self.room.keeps else self.pools:
            pool.evict_all()

    def _no_moves(self) -> SwapOps:
        return SwapOps([{} for _ in self.pools], [{} for _ in self.pools])
