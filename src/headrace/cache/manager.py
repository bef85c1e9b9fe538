"""Lends pages to requests, from every group's pool at once, and finds prefixes that are already computed."""

from collections.abc import Iterable
from dataclasses import dataclass

from headrace.cache.pool import PagePool
from headrace.cache.tree import Node, RadixTree, Salts, Tokens, prune
from headrace.contract.cache import NULL_PAGE, Capacity


@dataclass(slots=True, eq=False)
class Lease:
    """The pages of one request. In group g it holds `pages[g][first[g]:]`; those before have left the window."""

    pages: list[list[int]]
    first: list[int]
    salts: Salts
    tip: Node  # the node of the last published page
    published: int
    landmarks: tuple[int, ...]  # lengths in pages from which a later request is likely to resume

    @property
    def length(self) -> int:
        return len(self.pages[0])

    def held(self, group: int) -> list[int]:
        return self.pages[group][self.first[group] :]


class CacheManager:
    def __init__(self, capacity: Capacity, reuse_prefixes: bool = True) -> None:
        self.page_size = capacity.page_size
        self.pools = [PagePool(group, capacity.pool(window)) for group, window in enumerate(capacity.windows)]
        self.tree = RadixTree(len(capacity.windows), capacity.page_size)
        self._windows = capacity.windows
        self._reuse_prefixes = reuse_prefixes

    @property
    def available(self) -> int:
        """Pages, over all groups."""
        return sum(pool.available for pool in self.pools)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def match(self, tokens: Tokens, salts: Salts, limit: int) -> list[Node]:
        """The pages of the longest prefix, of at most `limit` tokens, from which every group can resume."""
        path = self.tree.walk(tokens, salts, limit // self.page_size)
        usable = len(path)
        # A missing page rules out every end that would read it, so the next to try is just before that page.
        while gaps := [
            index
            for group in range(len(self.pools))
            for index in range(self._first_read(group, usable * self.page_size), usable)
            if path[index].pages[group] == NULL_PAGE
        ]:
            usable = min(gaps)
        return path[:usable]

    def acquire(self, prefix: list[Node], tokens: Tokens, salts: Salts) -> Lease:
        """Starts a lease on what `match` found. Its landmarks are that, its fork from the tree, and its end."""
        tip = prefix[-1] if prefix else self.tree.root
        tip.pins += 1
        whole = (len(tokens) - 1) // self.page_size
        fork = self.tree.follow(tip, tokens, salts, whole).depth
        lease = Lease([], [], salts, tip, len(prefix), (len(prefix), fork, whole))
        for group, pool in enumerate(self.pools):
            lease.pages.append([node.pages[group] for node in prefix])
            lease.first.append(self._first_read(group, len(prefix) * self.page_size))
            for page in lease.held(group):
                pool.share(page)
        return lease

    def has_room(self, lease: Lease, tokens: int, ahead: int, spare: int) -> bool:
        """Whether the lease could reach `tokens` and leave `spare` pages, never running more than `ahead` ahead."""
        for pool, window in zip(self.pools, self._windows, strict=True):
            needed = self.pages_for(tokens) - lease.length
            if window is not None:
                needed = min(needed, self.pages_for(window + ahead) + 1)
            if needed + spare > pool.available:
                return False
        return True

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Extends the lease to cover `tokens`, in all groups or in none."""
        missing = self.pages_for(tokens) - lease.length
        if any(pool.available < missing for pool in self.pools):
            return False
        for pool, pages in zip(self.pools, lease.pages, strict=True):
            pages.extend(pool.allocate() for _ in range(missing))
        return True

    def publish(self, lease: Lease, tokens: Tokens, length: int) -> None:
        """Lets other requests find the full pages among the first `length` tokens."""
        while self._reuse_prefixes and lease.published < length // self.page_size:
            node = self.tree.child(lease.tip, tokens, lease.salts, lease.published)
            for pool, pages in zip(self.pools, lease.pages, strict=True):
                pool.publish(pages[lease.published], node)
            lease.tip.pins -= 1
            node.pins += 1
            lease.tip = node
            lease.published += 1

    def slide(self, lease: Lease, position: int) -> None:
        """Gives back the pages that no token from `position` on attends to. They must have been published first."""
        for group, window in enumerate(self._windows):
            if window is not None:
                first = max(self._first_read(group, position), lease.first[group])
                kept = [range(self._first_read(group, end * self.page_size), end) for end in lease.landmarks]
                for index in range(lease.first[group], first):
                    self.pools[group].release(lease.pages[group][index], spent=not any(index in each for each in kept))
                lease.first[group] = first

    def release(self, lease: Lease) -> None:
        self.slide(lease, lease.published * self.page_size)
        for group, pool in enumerate(self.pools):
            # Last page first, so that it is evicted first: a page is of no use without those before it.
            for page in reversed(lease.held(group)):
                pool.release(page)
        lease.tip.pins -= 1
        prune(lease.tip)

    def flush(self) -> None:
        for pool in self.pools:
            pool.evict_all()

    def audit(self, leases: Iterable[Lease]) -> None:
        leases = list(leases)
        for group, pool in enumerate(self.pools):
            pool.audit(page for lease in leases for page in lease.held(group))

    def _first_read(self, group: int, position: int) -> int:
        """The first page that the token at `position` attends to."""
        window = self._windows[group]
        return 0 if window is None else max(0, position - window + 1) // self.page_size
