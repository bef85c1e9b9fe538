"""The KV cache manager: allocates pages from every group's pool at once, and matches cached prefixes."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.contract.cross_attention import EncoderSequence
from headrace.contract.kv_cache import NULL_PAGE, EngineLimits
from headrace.contract.kv_transfer import HostCacheConfig, TransferPages
from headrace.kv_cache.cross_attention import CrossAttentionManager, EncoderPages
from headrace.kv_cache.host_cache import HostCache
from headrace.kv_cache.page_pool import PagePool
from headrace.kv_cache.radix_tree import Node, RadixTree, Salts, Tokens, prune
from headrace.kv_cache.retention import retention_policy


@dataclass(slots=True, eq=False)
class RequestPages:
    """The pages of one request. In group g it holds `pages[g][first[g]:]`; those before have left the window.

    In a recurrent group, those from which nothing will resume are the null page.
    """

    pages: list[list[int]]
    first: list[int]
    salts: Salts
    last_node: Node  # the node of the last page inserted in the radix tree
    num_inserted: int  # pages inserted so far
    checkpoints: tuple[int, ...]  # lengths in pages from which a later request is likely to resume
    encoder: Sequence[EncoderPages] = ()  # in the cross-attention group

    @property
    def length(self) -> int:
        return len(self.pages[0])

    def held(self, group: int) -> list[int]:
        return list(filter(None, self.pages[group][self.first[group] :]))


class KVCacheManager:
    def __init__(
        self, capacity: EngineLimits, reuse_prefixes: bool = True, host: HostCacheConfig | None = None
    ) -> None:
        self.page_size = capacity.page_size
        self.host = HostCache(host) if host else None
        offload = self.host.offload if self.host and self.host.config.keeps else None
        self.pools = [PagePool(index, capacity.pool(group), offload) for index, group in enumerate(capacity.groups)]
        self.policies = [retention_policy(group, capacity.page_size) for group in capacity.groups]
        self.cross_attention = CrossAttentionManager(capacity.cross_pages, reuse_prefixes)
        self._all_pools = self.pools + (self.host.pools if self.host else [])
        self.tree = RadixTree(len(self._all_pools), capacity.page_size)
        self._needs_checkpoints = any(policy.needs_checkpoints for policy in self.policies)
        self._unwritten: set[Node] = set()  # nodes whose recurrent states the step being scheduled may write
        self._reuse_prefixes = reuse_prefixes

    @property
    def available(self) -> int:
        """Pages, over all groups."""
        return sum(pool.available for pool in self.pools) + self.cross_attention.pool.available

    @property
    def usage(self) -> float:
        """The share of the fullest pool that requests hold."""
        pools = (*self.pools, self.cross_attention.pool)
        return max(1 - pool.available / pool.size for pool in pools if pool.size)

    def occupancy(self, pools: Iterable[PagePool]) -> tuple[int, int]:
        """(used, evictable) tokens, in the fullest of the largest pools."""
        pool = min(pools, key=lambda pool: (-pool.size, pool.available))
        return (pool.size - pool.available) * self.page_size, pool.idle * self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def match(self, tokens: Tokens, salts: Salts, limit: int) -> list[Node]:
        """The pages of the longest prefix, of at most `limit` tokens, from which every group can resume."""
        path = self.tree.walk(tokens, salts, limit // self.page_size)
        usable, groups = len(path), len(self.pools)
        # A missing page rules out every end that would read it, so the next to try is just before that page.
        for index in reversed(range(usable)):
            if NULL_PAGE in (pages := path[index].pages)[:groups] and any(
                not any(pages[group::groups]) and index >= policy.first_read(usable * self.page_size)
                for group, policy in enumerate(self.policies)
            ):
                usable = index
        return path[:usable]

    def begin_step(self) -> None:
        self._unwritten.clear()

    def is_ready(self, prefix: list[Node]) -> bool:
        """Whether the prefix is readable. Unlike KV, a recurrent state cannot be read in the step that writes it."""
        return not prefix or prefix[-1] not in self._unwritten

    def acquire(
        self, prefix: list[Node], tokens: Tokens, salts: Salts, encoder: Sequence[EncoderSequence] = ()
    ) -> RequestPages:
        """Locks the prefix that `match` found. Checkpoints are the hit, the fork from the tree, and the end.

        Pages that only the host has are missing until `restore`.
        """
        last_node = prefix[-1] if prefix else self.tree.root
        last_node.lock_ref += 1
        whole = (len(tokens) - 1) // self.page_size
        fork = self.tree.follow(last_node, tokens, salts, whole).depth
        request_pages = RequestPages([], [], salts, last_node, len(prefix), (len(prefix), fork, whole))
        for group, pool in enumerate(self.pools):
            request_pages.pages.append([node.pages[group] for node in prefix])
            request_pages.first.append(self.policies[group].first_read(len(prefix) * self.page_size))
            for page in request_pages.held(group):
                pool.share(page)
        request_pages.encoder = self.cross_attention.acquire(encoder, len(prefix) * self.page_size)
        return request_pages

    def restore(self, request_pages: RequestPages, prefix: list[Node], most: int | None) -> tuple[list[int], bool]:
        """Loads missing pages from the host, at up to `most` indices. Returns those, and whether that was all."""
        if (host := self.host) is None:
            return [], True
        columns = zip(request_pages.pages, request_pages.first, strict=True)
        missing = [[index for index in range(first, len(pages)) if not pages[index]] for pages, first in columns]
        indices = sorted(set().union(*missing))
        loaded = indices[:most]
        # Hold them all first, or the pages offloaded to make space could evict them from the host.
        held = [[host.hold(group, prefix[index]) for index in absent] for group, absent in enumerate(missing)]
        for group, (pool, absent) in enumerate(zip(self.pools, missing, strict=True)):
            for index in absent[: bisect_right(absent, max(loaded, default=-1))]:
                request_pages.pages[group][index] = pool.allocate()
                pool.insert(request_pages.pages[group][index], prefix[index])
                host.load(group, prefix[index])
        host.release(held)
        return loaded, loaded == indices

    def mark_fork(self, request_pages: RequestPages, tokens: Tokens, later: Tokens) -> None:
        """Adds a checkpoint where a waiting request will fork, since a recurrent state cannot be recovered later."""
        if self._needs_checkpoints:
            shortest = min(len(tokens), len(later) - 1)
            differs = np.append(np.not_equal(tokens[:shortest], later[:shortest]), True)
            request_pages.checkpoints += (int(differs.argmax()) // self.page_size,)

    def can_allocate(self, request_pages: RequestPages, tokens: int, ahead: int, spare: int) -> bool:
        """Whether the request could reach `tokens`, at most `ahead` tokens a step, and leave `spare` pages free."""
        for group, (pool, policy) in enumerate(zip(self.pools, self.policies, strict=True)):
            needed = policy.peak_pages(self.pages_for(tokens) - request_pages.length, ahead)
            missing = request_pages.pages[group][request_pages.first[group] :].count(NULL_PAGE)
            if missing + needed + spare > pool.available:
                return False
        return self.cross_attention.can_allocate(request_pages.encoder)

    def grow(self, request_pages: RequestPages, tokens: int, drafts: int) -> bool:
        """Allocates pages to cover `tokens`, in all groups or in none. The last `drafts` tokens may be rejected."""
        length, end = request_pages.length, self.pages_for(tokens)
        firsts = [policy.first_allocated(length, tokens - drafts) for policy in self.policies]
        if any(pool.available < end - first for pool, first in zip(self.pools, firsts, strict=True)):
            return False
        for pool, pages, first in zip(self.pools, request_pages.pages, firsts, strict=True):
            pages += [NULL_PAGE] * (first - length) + [pool.allocate() for _ in range(first, end)]
            for checkpoint in request_pages.checkpoints if self._reuse_prefixes else ():
                if length < checkpoint <= first and pages[checkpoint - 1] == NULL_PAGE and pool.available:
                    pages[checkpoint - 1] = pool.allocate()
        return True

    def insert(self, request_pages: RequestPages, tokens: Tokens, length: int) -> None:
        """Inserts the full pages among the first `length` tokens in the radix tree."""
        while self._reuse_prefixes and request_pages.num_inserted < length // self.page_size:
            node = self.tree.child(request_pages.last_node, tokens, request_pages.salts, request_pages.num_inserted)
            for pool, policy, pages in zip(self.pools, self.policies, request_pages.pages, strict=True):
                if pool.insert(pages[request_pages.num_inserted], node) and not policy.readable_at_once:
                    self._unwritten.add(node)
            request_pages.last_node.lock_ref -= 1
            node.lock_ref += 1
            request_pages.last_node = node
            request_pages.num_inserted += 1

    def free_out_of_window(self, request_pages: RequestPages, position: int) -> None:
        """Frees the pages that no token from `position` on attends to. `insert` must have seen them first."""
        for group, policy in enumerate(self.policies):
            first = policy.first_read(position)
            if first <= request_pages.first[group]:
                continue
            kept = [range(policy.first_read(end * self.page_size), end) for end in request_pages.checkpoints]
            for index in range(request_pages.first[group], first):
                if page := request_pages.pages[group][index]:
                    self.pools[group].release(page, cold=not any(index in each for each in kept))
            request_pages.first[group] = first

    def release(self, request_pages: RequestPages) -> None:
        self.free_out_of_window(request_pages, request_pages.num_inserted * self.page_size)
        for group, pool in enumerate(self.pools):
            # Last page first, so that it is evicted first: a page is of no use without those before it.
            for page in reversed(request_pages.held(group)):
                pool.release(page)
        self.cross_attention.release(request_pages.encoder)
        request_pages.last_node.lock_ref -= 1
        prune(request_pages.last_node)

    def flush(self) -> None:
        """Running requests keep their pages, but under a root that no later request starts from."""
        for pool in self._all_pools:
            pool.evict_all()
        self.cross_attention.flush()
        self.tree.root = Node(None, None, len(self._all_pools))

    def audit(self, all_request_pages: Iterable[RequestPages], transfers: Iterable[TransferPages] = ()) -> None:
        all_request_pages, transfers = list(all_request_pages), list(transfers)
        for group, pool in enumerate(self.host.pools if self.host else ()):
            pool.audit(page for transfer_pages in transfers for page in transfer_pages[group])
        for group, pool in enumerate(self.pools):
            pool.audit(page for request_pages in all_request_pages for page in request_pages.held(group))
        self.cross_attention.audit(held for request_pages in all_request_pages for held in request_pages.encoder)
