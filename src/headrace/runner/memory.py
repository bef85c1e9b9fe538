"""Measures a device's memory, and describes how many ranks share it."""

from typing import NamedTuple

import psutil
import torch

from headrace.config.cgroups import limit_memory

GIB = 2**30
HOST_SHARE = 0.5  # of what the weights leave: on a CPU, other programs need memory too


class Memory(NamedTuple):
    free: int
    total: int
    shared_with_host: bool
    colocated_ranks: int = 1  # on the device; `free` is one's part


class NodeShare(NamedTuple):
    """A rank's index among the ranks on its node, and how many share that node."""

    rank: int = 0
    ranks: int = 1  # of its engine
    engines: int = 1

    @property
    def colocated_ranks(self) -> int:
        return self.ranks * self.engines


WHOLE_NODE = NodeShare()


def measure_memory(device: torch.device) -> Memory:
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        module.empty_cache()
        free, total = module.mem_get_info(device)
        return Memory(free, total, shared_with_host=False)
    host = psutil.virtual_memory()
    return Memory(*limit_memory(host.available, host.total), shared_with_host=True)


def size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
