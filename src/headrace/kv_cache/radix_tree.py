"""The radix tree: one node for each full page of tokens, under one root for all salts."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Mapping
from typing import TypeAlias

from headrace.contract.kv_cache import NULL_PAGE

Tokens: TypeAlias = "array[int]"
Salts: TypeAlias = Mapping[int, Hashable]
"""By page index: what its KV depends on besides its tokens and the pages before. The first page always has a salt."""


class Node:
    __slots__ = ("children", "depth", "key", "lock_ref", "pages", "parent")

    def __init__(self, parent: Node | None, key: Hashable, groups: int) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.key = key
        self.children: dict[Hashable, Node] = {}
        # A device page for each group, then a host page for each. They are evicted separately, so some may be null.
        self.pages = [NULL_PAGE] * groups
        self.lock_ref = 0  # requests that will insert their next page below this node


class RadixTree:
    def __init__(self, groups: int, page_size: int) -> None:
        self.root = Node(None, None, groups)
        self._page_size = page_size

    def walk(self, tokens: Tokens, salts: Salts, pages: int) -> list[Node]:
        """The nodes of the first `pages` pages of `tokens`, as far as the tree has them."""
        path: list[Node] = []
        packed, width = tokens.tobytes(), self._page_size * tokens.itemsize
        node = self.root
        for index in range(pages):
            page = packed[index * width : (index + 1) * width]
            if (child := node.children.get((salts[index], page) if index in salts else page)) is None:
                break
            path.append(node := child)
        return path

    def follow(self, node: Node, tokens: Tokens, salts: Salts, pages: int) -> Node:
        """Where `walk` would end, given where it ended some time ago. This takes time only for what has changed."""
        while node.parent is not None and node.parent.children.get(node.key) is not node:
            node = node.parent
        while node.depth < pages and (child := node.children.get(self._key(tokens, salts, node.depth))):
            node = child
        return node

    def child(self, parent: Node, tokens: Tokens, salts: Salts, index: int) -> Node:
        """The node of page `index`, added if it is new."""
        key = self._key(tokens, salts, index)
        if key not in parent.children:
            parent.children[key] = Node(parent, key, len(parent.pages))
        return parent.children[key]

    def _key(self, tokens: Tokens, salts: Salts, index: int) -> Hashable:
        page = tokens[index * self._page_size : (index + 1) * self._page_size].tobytes()
        return (salts[index], page) if index in salts else page


def prune(node: Node) -> None:
    """Removes `node` if nothing needs it any more, and then its ancestors likewise."""
    while node.parent is not None and not (node.children or node.lock_ref or any(node.pages)):
        del node.parent.children[node.key]
        node = node.parent
