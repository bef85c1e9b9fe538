"""Host pages that stage a KV transfer, from one engine's radix tree to another's."""

from headrace.contract.kv_transfer import TransferPages
from headrace.kv_cache.manager import KVCacheManager
from headrace.kv_cache.radix_tree import Node, Salts, Tokens, prune


class TransferPageManager:
    """The pages for a range let an engine that can resume at the range's start resume at its end."""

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
            # First hold the nodes that have a host copy, or offloading the others could evict it.
            copies = {node: self._host.hold(group, node) for node in nodes if self._host.copy_of(group, node)}
            transfer_pages.append([copies.get(node) or self._host.hold(group, node) for node in nodes])
        return transfer_pages

    def reserve(self, pages: range) -> TransferPages:
        return [
            [pool.allocate() for _ in span] for span, pool in zip(self._spans(pages), self._host.pools, strict=True)
        ]

    def unpack(self, transfer_pages: TransferPages, tokens: Tokens, salts: Salts, pages: range) -> None:
        """Inserts the received pages in the radix tree. They stay held."""
        tree = self._cache.tree
        path = [tree.root]
        for index in range(pages.stop):
            path.append(tree.child(path[-1], tokens, salts, index))
        for span, pool, copies in zip(self._spans(pages), self._host.pools, transfer_pages, strict=True):
            for index, copy in zip(span, copies, strict=True):
                pool.insert(copy, path[1 + index])
        prune(path[-1])

    def _spans(self, pages: range) -> list[range]:
        position = pages.stop * self._cache.page_size
        firsts = (policy.first_read(position) for policy in self._cache.policies)
        return [range(max(pages.start, first), pages.stop) for first in firsts]
