"""How much memory a device has, and how many ranks share it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

GIB = 2**30
HOST_SHARE = 0.5  # of what the weights leave: on a CPU, other programs need memory too


class Memory(NamedTuple):
    free: int
    total: int
    shared_with_host: bool
    sharers: int = 1  # ranks on the device; `free` is one's part


class Share(NamedTuple):
    """A rank's place among those that use its machine."""

    rank: int = 0
    ranks: int = 1  # of its engine
    engines: int = 1

    @property
    def sharers(self) -> int:
        return self.ranks * self.engines


WHOLE_MACHINE = Share()


def measure_memory(device: torch.device) -> Memory:
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        module.empty_cache()
        free, total = module.mem_get_info(device)
        return Memory(free, total, shared_with_host=False)
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    with suppress(OSError, ValueError, KeyError):  # no cgroup, or a limit of "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        usage = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        free, total = min(free, limit - int(usage["anon"])), min(total, limit)
    return Memory(free, total, shared_with_host=True)


def size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
