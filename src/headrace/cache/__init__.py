"""Who holds which KV page: page pools, and a radix tree of pages over them."""

from headrace.cache.manager import CacheManager, Lease
from headrace.cache.parcels import Parcels
from headrace.cache.tree import Node

__all__ = ["CacheManager", "Lease", "Node", "Parcels"]
