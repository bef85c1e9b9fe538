"""The k_scale and v_scale of a layer's FP8 KV cache, which stores keys and values divided by them."""

from functools import cached_property

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import PageLayout
from headrace.ops import PagedCache

RESCALED_PAGES = 256  # pages that are converted to float32 at once


class KVCacheScales:
    """The scales default to 1, so they are not a `Weight`, which a checkpoint is required to have."""

    def __init__(self, module: str, layout: PageLayout, device: torch.device) -> None:
        self.module = module  # the attention's name in the checkpoint
        self.heads = layout.heads  # KV heads before sharding
        self.is_mla = layout.values_in_keys  # the values are a slice of the keys, and so share their scale
        self._own = range(layout.heads)
        self._device = device
        self._caches: list[PagedCache] = []

    def keep_heads(self, heads: range) -> None:
        self._own = heads

    @cached_property
    def value(self) -> Tensor:
        """[this rank's KV heads, 2], as `PagedCache.scales`."""
        return torch.ones(len(self._own), 2, dtype=torch.float32, device=self._device)

    def attach(self, cache: PagedCache) -> PagedCache:
        self._caches.append(cache)
        return cache._replace(scales=self.value)

    def write(self, key_scales: Tensor | None, value_scales: Tensor | None) -> None:
        """Each is [1] or [heads]. None keeps the current scales."""
        new = self.value.clone()
        for column, scales in enumerate((key_scales, key_scales if self.is_mla else value_scales)):
            if scales is not None:
                new[:, column] = scales.expand(self.heads)[self._own.start : self._own.stop]
        if not torch.equal(new, self.value):
            for cache in self._caches:
                _rescale(cache, self.value / new)
            self.value.copy_(new)


def _rescale(cache: PagedCache, factors: Tensor) -> None:
    """Requantises the pages in the page table, which a request that is paused during a weight update still needs."""
    limit = torch.finfo(cache.keys.dtype).max
    for pool, by_head in zip((cache.keys, cache.values), factors.unbind(1), strict=True):
        if not pool.untyped_storage().nbytes():  # its memory is released
            continue
        for pages in cache.table.unique().long().split(RESCALED_PAGES):
            codes = pool.view(torch.uint8).flatten(2)
            rescaled = codes[pages].view(pool.dtype).float() * by_head[:, None]
            codes[pages] = rescaled.clamp_(-limit, limit).to(pool.dtype).view(torch.uint8)
