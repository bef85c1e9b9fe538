"""KV cache management: page pools, retention policies, and the radix tree for prefix caching."""

from headrace.kv_cache.manager import KVCacheManager, RequestPages
from headrace.kv_cache.radix_tree import Node
from headrace.kv_cache.transfer_pages import TransferPageManager

__all__ = ["KVCacheManager", "Node", "RequestPages", "TransferPageManager"]
