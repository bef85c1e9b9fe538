"""The KV copier: moves pages between device and host in batches, and never waits for the device.

All work on device pages runs on the compute stream. Offloaded pages are gathered into a staging buffer there, and
copied to the host on a separate stream, which overlaps with the loads and the next step.
"""

from collections import deque
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.ops import Ops
from headrace.ops.transfer import upload
from headrace.runner.offload.host_pool import HostKVPool

STAGING_BYTES = 128 << 20  # a batch takes two launches for each layer, which must not outlast its copy
STAGING_BUFFERS = 2

CopyBatch = list[tuple[int, int]]  # host pages in ascending order, each with its device page


class KVCopier:
    def __init__(self, ops: Ops) -> None:
        """Create it before memory is planned, so that its staging buffers are accounted for."""
        self._ops = ops
        self._on_gpu = ops.device.type == "cuda"
        self._streams: Any = torch.cuda if self._on_gpu else torch.cpu  # whose streams and events do nothing
        self._offload_stream = self._streams.Stream()
        self._staging = deque((self._new_staging(STAGING_BYTES), self._streams.Event()) for _ in range(STAGING_BUFFERS))

    def move(self, host_pool: HostKVPool, offloads: Mapping[int, int], loads: Mapping[int, int]) -> None:
        """As in `SwapOps`."""
        if not offloads.keys().isdisjoint(loads.values()):  # a page comes back before it has left
            self.move(host_pool, offloads, {})
            offloads = {}
        if loads:
            self._streams.current_stream().wait_stream(self._offload_stream)
        to_load = sorted((host_page, page) for page, host_page in loads.items())
        # In this order, a page has been gathered by the time that a load overwrites it.
        load_order = {page: index for index, (_, page) in enumerate(to_load)}
        to_offload = sorted(offloads.items(), key=lambda pair: (load_order.get(pair[1], len(load_order)), pair))
        size = max(1, STAGING_BYTES // host_pool.page_bytes)
        batches = (
            [sorted(pairs[at : at + size]) for at in range(0, len(pairs), size)] for pairs in (to_offload, to_load)
        )
        for offload_batch, load_batch in zip_longest(*batches):
            if offload_batch:
                self._offload(host_pool, offload_batch)
            if load_batch:
                self._load(host_pool, load_batch)

    def fence(self) -> Callable[[], None]:
        """Returns what another thread can call to wait for all moves so far."""
        self._offload_stream.wait_stream(self._streams.current_stream())
        passed = self._streams.Event()
        passed.record(self._offload_stream)
        wait: Callable[[], None] = passed.synchronize
        return wait

    def close(self) -> None:
        """The staging buffers must not be freed while they are read."""
        self.fence()()

    def _offload(self, host_pool: HostKVPool, batch: CopyBatch) -> None:
        compute_stream, (staging, emptied) = self._streams.current_stream(), self._staging.popleft()
        emptied.wait(compute_stream)
        staging = staging if len(staging) >= host_pool.page_bytes else self._new_staging(host_pool.page_bytes)
        rows = staging[: len(batch) * host_pool.page_bytes].view(len(batch), -1)
        host_pool.gather(self._device_pages(batch), rows)
        runs = list(host_pool.runs([host_page for host_page, _ in batch]))
        self._offload_stream.wait_stream(compute_stream)  # also for the earlier loads from these host pages
        with self._streams.stream(self._offload_stream):
            for run, host in runs:
                host.copy_(rows[run], non_blocking=self._on_gpu)
        emptied.record(self._offload_stream)
        self._staging.append((staging, emptied))

    def _load(self, host_pool: HostKVPool, batch: CopyBatch) -> None:
        rows = torch.empty((len(batch), host_pool.page_bytes), dtype=torch.uint8, device=self._ops.device)
        for run, host in host_pool.runs([host_page for host_page, _ in batch]):
            rows[run].copy_(host, non_blocking=self._on_gpu)
        host_pool.scatter(self._device_pages(batch), rows)

    def _device_pages(self, batch: CopyBatch) -> Tensor:
        return upload([page for _, page in batch], np.int64, self._ops.device)

    def _new_staging(self, size: int) -> Tensor:
        staging = torch.empty(size, dtype=torch.uint8, device=self._ops.device)
        self._ops.cache_allocations.add(staging)  # so that it is released with them
        return staging
