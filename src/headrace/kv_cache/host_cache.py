"""The host tier of the hierarchical cache. Host pages hang in the same radix tree, as one more group per group."""

from headrace.contract.kv_cache import NULL_PAGE
from headrace.contract.kv_transfer import HostCacheConfig, SwapOps, TransferPages
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.radix_tree import Node


class HostCache:
    def __init__(self, config: HostCacheConfig) -> None:
        self.config = config
        self._groups = len(config.pages)
        self.pools = [PagePool(self._groups + group, size) for group, size in enumerate(config.pages)]
        self._moves = self._no_moves()
        self._read: list[tuple[int, int]] = []  # host pages held for queued loads, since offloads run first

    def copy_of(self, group: int, node: Node) -> int:
        return node.pages[self._groups + group]

    def hold(self, group: int, node: Node) -> int:
        """Holds the node's host page, offloading it if there is none. Returns the null page if the pool is full."""
        pool = self.pools[group]
        if copy := self.copy_of(group, node):
            pool.share(copy)
        elif pool.available:
            pool.insert(copy := pool.allocate(), node)
            self._moves.offloads[group][copy] = node.pages[group]
        return copy

    def offload(self, group: int, node: Node) -> None:
        """Keeps a host copy of a device page that is about to be evicted."""
        if (copy := self.hold(group, node)) != NULL_PAGE:
            self.pools[group].release(copy)

    def load(self, group: int, node: Node) -> None:
        """Queues a load of the node's device page from the host."""
        copy = self._moves.loads[group][node.pages[group]] = self.hold(group, node)
        self._read.append((group, copy))

    def release(self, transfer_pages: TransferPages) -> None:
        for pool, copies in zip(self.pools, transfer_pages, strict=True):
            for copy in reversed(copies):
                pool.release(copy)
        self._trim()

    def take_moves(self) -> SwapOps | None:
        """The queued copies. They must reach the device before the step that has just been scheduled."""
        if not (self._read or any(self._moves.offloads)):
            return None
        while self._read:
            group, copy = self._read.pop()
            self.pools[group].release(copy, cold=True)  # the device has it too, so it is evicted first
        self._trim()
        moves, self._moves = self._moves, self._no_moves()
        return moves

    def _trim(self) -> None:
        for pool in () if self.config.keeps else self.pools:
            pool.evict_all()

    def _no_moves(self) -> SwapOps:
        return SwapOps([{} for _ in self.pools], [{} for _ in self.pools])
