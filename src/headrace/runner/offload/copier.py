"""Copies pages between device and host, a batch at a time, and never waits for the device.

All that touches the device's pages runs on the steps' stream. Spilled pages are gathered into a tray there, and leave
it on a stream of their own, beside the loads and the next step.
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

TRAY_BYTES = 128 << 20  # a batch takes two launches for each layer, which must not outlast its copy
TRAYS = 2

CopyBatch = list[tuple[int, int]]  # host pages in ascending order, each with its device page


class KVCopier:
    def __init__(self, ops: Ops) -> None:
        """Make it before the device's memory is divided."""
        self._ops = ops
        self._on_gpu = ops.device.type == "cuda"
        self._streams: Any = torch.cuda if self._on_gpu else torch.cpu  # whose streams and events do nothing
        self._outbound = self._streams.Stream()
        self._trays = deque((self._new_tray(TRAY_BYTES), self._streams.Event()) for _ in range(TRAYS))

    def move(self, host_pool: HostKVPool, spills: Mapping[int, int], loads: Mapping[int, int]) -> None:
        """As in `SwapOps`."""
        if not spills.keys().isdisjoint(loads.values()):  # a page comes back before it has left
            self.move(host_pool, spills, {})
            spills = {}
        if loads:
            self._streams.current_stream().wait_stream(self._outbound)
        inward = sorted((copy, page) for page, copy in loads.items())
        # In this order, a page has been gathered by the time that a load overwrites it.
        turns = {page: turn for turn, (_, page) in enumerate(inward)}
        outward = sorted(spills.items(), key=lambda pair: (turns.get(pair[1], len(turns)), pair))
        size = max(1, TRAY_BYTES // host_pool.page_bytes)
        batches = ([sorted(pairs[at : at + size]) for at in range(0, len(pairs), size)] for pairs in (outward, inward))
        for leaving, coming in zip_longest(*batches):
            if leaving:
                self._spill(host_pool, leaving)
            if coming:
                self._load(host_pool, coming)

    def fence(self) -> Callable[[], None]:
        """Returns what another thread can call to wait for all moves so far."""
        self._outbound.wait_stream(self._streams.current_stream())
        passed = self._streams.Event()
        passed.record(self._outbound)
        wait: Callable[[], None] = passed.synchronize
        return wait

    def close(self) -> None:
        """The trays must not be freed while they are read."""
        self.fence()()

    def _spill(self, host_pool: HostKVPool, batch: CopyBatch) -> None:
        steps, (tray, emptied) = self._streams.current_stream(), self._trays.popleft()
        emptied.wait(steps)
        tray = tray if len(tray) >= host_pool.page_bytes else self._new_tray(host_pool.page_bytes)
        rows = tray[: len(batch) * host_pool.page_bytes].view(len(batch), -1)
        host_pool.gather(self._device_pages(batch), rows)
        runs = list(host_pool.runs([copy for copy, _ in batch]))
        self._outbound.wait_stream(steps)  # also for the earlier loads from these host pages
        with self._streams.stream(self._outbound):
            for run, host in runs:
                host.copy_(rows[run], non_blocking=self._on_gpu)
        emptied.record(self._outbound)
        self._trays.append((tray, emptied))

    def _load(self, host_pool: HostKVPool, batch: CopyBatch) -> None:
        rows = torch.empty((len(batch), host_pool.page_bytes), dtype=torch.uint8, device=self._ops.device)
        for run, host in host_pool.runs([copy for copy, _ in batch]):
            rows[run].copy_(host, non_blocking=self._on_gpu)
        host_pool.scatter(self._device_pages(batch), rows)

    def _device_pages(self, batch: CopyBatch) -> Tensor:
        return upload([page for _, page in batch], np.int64, self._ops.device)

    def _new_tray(self, size: int) -> Tensor:
        tray = torch.empty(size, dtype=torch.uint8, device=self._ops.device)
        self._ops.held_caches.add(tray)  # so that it is released with them
        return tray
