"""Private Gloo and NCCL process groups. torch.distributed is not told of them: its default group may be a trainer's."""

from datetime import timedelta
from typing import Any

import torch

distributed: Any = torch.distributed  # what it has depends on how torch was built


def gloo_group(store: Any, rank: int, size: int, timeout: timedelta, address: str | None, threads: int = 2) -> Any:
    """It listens only on `address`. With None, torch chooses by GLOO_SOCKET_IFNAME or the host's name."""
    if address is None:
        return distributed.ProcessGroupGloo(store, rank, size, timeout)
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    options._threads = threads
    return distributed.ProcessGroupGloo(store, rank, size, options)


def nccl_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """It connects at its first collective."""
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return distributed.ProcessGroupNCCL(store, rank, size, options)
