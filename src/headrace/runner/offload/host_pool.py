"""The host KV pool for some layers of one group. A page is one row of bytes, so adjacent pages take one copy."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headrace.ops import PagedCache

SLAB_BYTES = 64 << 20  # pinning takes far longer than copying, so it is done a slab at a time, on first use
LEAST_SLAB_PAGES = 8
WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


class HostKVPool:
    def __init__(self, group: int, caches: Sequence[PagedCache]) -> None:
        parts = (part for cache in caches for part in (cache.keys, cache.values, cache.states))
        rows = [part.view(len(part), -1).view(torch.uint8) for part in parts if part is not None and part.numel()]
        self.group = group
        self.page_bytes = sum(each.shape[1] for each in rows)
        # Kernels that gather and scatter move an element at a time.
        self._word = next(word for word in WORDS if all(each.shape[1] % word.itemsize == 0 for each in rows))
        self._parts = [each.view(self._word) for each in rows]
        self._pinned = rows[0].is_cuda
        # torch rounds pinned memory up to a power of two.
        self._slab_pages = max(SLAB_BYTES, 1 << (LEAST_SLAB_PAGES * self.page_bytes).bit_length()) // self.page_bytes
        self._slabs: dict[int, Tensor] = {}

    def gather(self, pages: Tensor, rows: Tensor) -> None:
        """From the device's pages into `rows`, which is [pages, page bytes] on the device."""
        torch.cat([part.index_select(0, pages) for part in self._parts], dim=1, out=rows.view(self._word))

    def scatter(self, pages: Tensor, rows: Tensor) -> None:
        columns = rows.view(self._word).split([part.shape[1] for part in self._parts], dim=1)
        for part, source in zip(self._parts, columns, strict=True):
            part.index_copy_(0, pages, source)

    def page(self, host_page: int) -> Tensor:
        slab, row = divmod(host_page - 1, self._slab_pages)
        return self._slab(slab)[row]

    def runs(self, host_pages: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
        """Slices of `host_pages` that are adjacent in the host's memory, each with that memory."""
        start = 0
        for end in range(1, len(host_pages) + 1):
            if (
                end == len(host_pages)
                or host_pages[end] != host_pages[end - 1] + 1
                or host_pages[end - 1] % self._slab_pages == 0
            ):
                slab, row = divmod(host_pages[start] - 1, self._slab_pages)
                yield slice(start, end), self._slab(slab)[row : row + end - start]
                start = end

    def _slab(self, index: int) -> Tensor:
        if index not in self._slabs:
            shape = (self._slab_pages, self.page_bytes)
            self._slabs[index] = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        return self._slabs[index]
