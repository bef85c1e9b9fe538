"""Process groups shared with trainers. torch.distributed is not told of them, since its default may be a trainer's."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.contract.errors import RequestError
from headrace.contract.orders import Broadcasts, JoinGroup, LeaveGroup

distributed: Any = torch.distributed  # what it has depends on how torch was built


class Group:
    """All that it does waits for others, so it has a thread of its own. After a failure it is of no more use."""

    def __init__(self, order: JoinGroup, device: torch.device, timeout: timedelta) -> None:
        self.failed = False
        self._order = order
        self._device = device if order.backend == "nccl" else torch.device("cpu")
        self._timeout = timeout
        self._thread = ThreadPoolExecutor(1, "headrace-group")
        self._backend: Any = None
        self._stream: torch.cuda.Stream | None = None  # so that steps go on meanwhile

    def join(self) -> Future[None]:
        return self._thread.submit(self._attempt, "could not be joined", self._connect)

    def receive(self, layouts: dict[str, tuple[list[int], torch.dtype]]) -> Future[dict[str, Tensor]]:
        return self._thread.submit(self._attempt, "has failed", partial(self._receive, layouts))

    def leave(self) -> Future[None]:
        left = self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)
        return left

    def _attempt(self, failure: str, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:  # each backend has errors of its own
            reason = str(error).strip().partition("\n")[0]
        self.failed = True
        self._disconnect()
        raise RequestError(f"The group {self._order.name} {failure}: {reason}")

    def _connect(self) -> None:
        name, rank, size = self._order.name, self._order.rank, self._order.size
        store = distributed.TCPStore(self._order.address, self._order.port, size, False, self._timeout)
        # Trainers put the name before their keys, and torch puts the other two there when it makes their group.
        for prefix in (name, f"{name}/", f"{self._device.type}/"):
            store = distributed.PrefixStore(prefix, store)
        if self._order.backend == "gloo":
            self._backend = distributed.ProcessGroupGloo(store, rank, size, self._timeout)
            return
        torch.cuda.set_device(self._device)
        self._stream = torch.cuda.Stream(self._device)
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        self._backend = distributed.ProcessGroupNCCL(store, rank, size, options)

    def _receive(self, layouts: dict[str, tuple[list[int], torch.dtype]]) -> dict[str, Tensor]:
        """All arrive before any is written, so a trainer that dies halfway does no harm."""
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts.values())
        crowded = self._stream is not None and 2 * size > torch.cuda.mem_get_info(self._device)[0]
        tensors = {}
        with torch.cuda.stream(self._stream):
            for name, (shape, dtype) in layouts.items():
                tensor = torch.empty(shape, dtype=dtype, device=self._device)
                self._backend.broadcast(tensor, 0).wait()
                tensors[name] = tensor.cpu() if crowded else tensor
        if self._stream is not None:
            self._stream.synchronize()
        return tensors

    def _disconnect(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            with suppress(RuntimeError):  # the trainer may be gone
                backend.abort() if self.failed else backend.shutdown()


class Groups:
    def __init__(self, device: torch.device, timeout_seconds: float) -> None:
        self._device = device
        self._timeout = timedelta(seconds=timeout_seconds)
        self._groups: dict[str, Group] = {}

    def join(self, order: JoinGroup) -> Future[None]:
        if (group := self._groups.get(order.name)) and not group.failed:
            raise RequestError(f"There is a group {order.name} already. Destroy it first.")
        if order.backend == "nccl" and not (self._device.type == "cuda" and distributed.is_nccl_available()):
            raise RequestError(f"The backend nccl cannot be used on {self._device}. Pass the backend gloo.")
        group = self._groups[order.name] = Group(order, self._device, self._timeout)
        return group.join()

    def leave(self, order: LeaveGroup) -> Future[None]:
        if order.name not in self._groups:
            raise RequestError(f"There is no group {order.name}.")
        return self._groups.pop(order.name).leave()

    def receive(self, broadcasts: Broadcasts) -> Future[dict[str, Tensor]]:
        if (group := self._groups.get(broadcasts.group)) is None or group.failed:
            raise RequestError(f"There is no group {broadcasts.group}. Call init_weights_update_group first.")
        layouts = zip(broadcasts.shapes, map(_dtype, broadcasts.dtypes), strict=True)
        return group.receive(dict(zip(broadcasts.names, layouts, strict=True)))


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise RequestError(f"dtypes: torch has no dtype {name}.")
    return dtype
