"""The page pool of one KV cache group. A page is free, held by requests, or idle: cached in the tree and evictable."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from headrace.contract.kv_cache import NULL_PAGE
from headrace.kv_cache.radix_tree import Node, prune


class PagePool:
    def __init__(self, group: int, size: int, offload: Callable[[int, Node], None] | None = None) -> None:
        """`offload` is called just before a page is evicted, while its node still has it, unless the page is cold."""
        self.size = size
        self._group = group
        self._offload = offload
        # A stack with the low numbers on top, so that memory which was touched before is used again first.
        self._free = list(range(size, NULL_PAGE, -1))
        self._holders = [0] * (size + 1)
        self._nodes: dict[int, Node] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cold: OrderedDict[int, None] = OrderedDict()  # idle pages that are unlikely to be hit

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self) -> int:
        if self._offload and not (self._free or self._cold):
            self._offload(self._group, self._nodes[next(iter(self._idle))])
        page = self._free.pop() if self._free else self._evict()
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)
        self._cold.pop(page, None)

    def release(self, page: int, cold: bool = False) -> None:
        """Drops one reference. A cold page is evicted before all others."""
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._nodes:
            self._idle[page] = None
            if cold:
                self._cold[page] = None
        else:
            self._free.append(page)

    def insert(self, page: int, node: Node) -> bool:
        """Attaches a held page to a tree node. If the node has one already, this page stays private."""
        if taken := node.pages[self._group] == NULL_PAGE != page:
            node.pages[self._group] = page
            self._nodes[page] = node
        return taken

    def evict_all(self) -> None:
        while self._idle:
            self._free.append(self._evict())

    def audit(self, held: Iterable[int]) -> None:
        """Asserts that each page is in exactly one state, given every page that every request holds."""
        holders = Counter(held)
        assert holders == {page: count for page, count in enumerate(self._holders) if count}
        assert sorted([*holders, *self._free, *self._idle]) == list(range(1, self.size + 1))
        assert self._idle.keys() == self._nodes.keys() - holders.keys() >= self._cold.keys()
        assert all(node.pages[self._group] == page for page, node in self._nodes.items())
        assert self._nodes.keys().isdisjoint(self._free)

    def _evict(self) -> int:
        page, _ = (self._cold or self._idle).popitem(last=False)
        self._idle.pop(page, None)
        node = self._nodes.pop(page)
        node.pages[self._group] = NULL_PAGE
        prune(node)
        return page
