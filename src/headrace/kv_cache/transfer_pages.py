"""The host pages that take a prefix from one engine's tree to another's."""

from headrace.contract.kv_transfer import TransferPages
from headrace.kv_cache.manager import KVCacheManager
from headrace.kv_cache.radix_tree import Node, Salts, Tokens, prune


class TransferPageManager:
    """A parcel for a range of pages lets an engine that can resume at the range's start resume at its end."""

    def __init__(self, cache: KVCacheManager) -> None:
        assert cache.host is not None
        self.release = cache.host.release
        self._cache = cache
        self._host = cache.host

    def could_fit(self, pages: range) -> bool:
        return all(len(span) <= pool.size for span, pool in zip(self._spans(pages), self._host.pools, strict=True))

    def fits_now(self, pages: range) -> bool:
        return all(len(span) <= pool.available for span, pool in zip(self._spans(pages), self._host.pools, strict=True))

    def pack(self, prefix: list[Node], pages: range) -> TransferPages:
        transfer_pages = []
        for group, span in enumerate(self._spans(pages)):
            nodes = prefix[span.start : span.stop]
            # First those that have a copy, or making the others' could evict it.
            copies = {node: self._host.hold(group, node) for node in nodes if self._host.copy_of(group, node)}
            transfer_pages.append([copies.get(node) or self._host.hold(group, node) for node in nodes])
        return transfer_pages

    def reserve(self, pages: range) -> TransferPages:
        return [
            [pool.allocate() for _ in span] for span, pool in zip(self._spans(pages), self._host.pools, strict=True)
        ]

    def unpack(self, transfer_pages: TransferPages, tokens: Tokens, salts: Salts, pages: range) -> None:
        """Lets requests find what has arrived in reserved pages. Those stay held."""
        tree = self._cache.tree
        path = [tree.root]
        for index in range(pages.stop):
            path.append(tree.child(path[-1], tokens, salts, index))
        for span, pool, copies in zip(self._spans(pages), self._host.pools, transfer_pages, strict=True):
            for index, copy in zip(span, copies, strict=True):
                pool.publish(copy, path[1 + index])
        prune(path[-1])

    def _spans(self, pages: range) -> list[range]:
        position = pages.stop * self._cache.page_size
        firsts = (self._cache.first_read(group, position) for group in range(len(self._host.pools)))
        return [range(max(pages.start, first), pages.stop) for first in firsts]
