"""Process groups for weight updates: joins a trainer's group, and receives its broadcasts."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from headrace.contract.control import DestroyGroup, InitGroup, UpdateFromGroup
from headrace.distributed.process_groups import distributed, gloo_group, nccl_group
from headrace.distributed.stores import CLOSING_SECONDS, PollingStore
from headrace.errors import RequestError
from headrace.quoting import first_line, some

SENTINEL = bytes.fromhex("9d3be671c458ffff")  # its end is a NaN in every float format


class WeightUpdateGroup:
    """Every operation blocks on other ranks, so it has its own thread. After a failure it cannot be used again."""

    def __init__(self, request: InitGroup, device: torch.device, timeout: timedelta) -> None:
        self.failed = False
        self._request = request
        self._device = device if request.backend == "nccl" else torch.device("cpu")
        self._timeout = timeout
        self._closed = threading.Event()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._store: PollingStore | None = None  # the backend does not keep it alive
        self._backend: Any = None
        self._stream: torch.cuda.Stream | None = None  # so that steps go on meanwhile
        # Not an executor's, which Python would wait for at exit.
        self._thread = threading.Thread(target=self._work, name="headrace-group", daemon=True)
        self._thread.start()

    def join(self) -> Future[None]:
        return self._submit(partial(self._attempt, "could not be joined", self._connect))

    def receive(self, layouts: dict[str, tuple[list[int], torch.dtype]]) -> Future[dict[str, Tensor]]:
        return self._submit(partial(self._attempt, "has failed", partial(self._receive, layouts)))

    def leave(self) -> Future[None]:
        left = self._submit(self._disconnect)
        self._jobs.put(None)
        return left

    def close(self) -> None:
        """Gives up a join that waits for other ranks. What cannot be interrupted is left behind."""
        self._closed.set()
        self.leave()
        self._thread.join(CLOSING_SECONDS)

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._jobs.put((work, outcome))
        return outcome

    def _work(self) -> None:
        for work, outcome in iter(self._jobs.get, None):
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            del work, outcome  # or the tensors would stay until the next job

    def _attempt(self, failure: str, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except RequestError as error:  # the group is still in sync
            message = str(error)
        except Exception as error:  # each backend has errors of its own
            message = f"The group {self._request.group_name} {failure}: {first_line(error)}"
            self.failed = True
        if self.failed:
            self._disconnect()
        raise RequestError(message)

    def _connect(self) -> None:
        name, rank, size = self._request.group_name, self._request.rank_offset, self._request.world_size
        store = distributed.TCPStore(
            self._request.master_address, self._request.master_port, size, False, self._timeout
        )
        # Trainers put the name before their keys, and torch puts the other two there when it makes their group.
        for prefix in (name, f"{name}/", f"{self._device.type}/"):
            store = distributed.PrefixStore(prefix, store)
        if self._request.backend == "gloo":
            self._store = PollingStore(store, self._closed, self._timeout.total_seconds())
            self._backend = gloo_group(self._store, rank, size, self._timeout, address=None)
            return
        torch.cuda.set_device(self._device)
        self._stream = torch.cuda.Stream(self._device)
        self._backend = nccl_group(store, rank, size, self._timeout)

    def _receive(self, layouts: dict[str, tuple[list[int], torch.dtype]]) -> dict[str, Tensor]:
        """All arrive before any is written, so a trainer that dies halfway does no harm."""
        if self._stream is None:
            arrived = {name: self._receive_measured(*layout) for name, layout in layouts.items()}
            if wrong := [name for name, tensor in arrived.items() if tensor is None]:
                raise RequestError(
                    f"These were not broadcast in the size that dtypes and shapes declare: {some(wrong)}. "
                    "The old weights are still being served."
                )
            return {name: tensor for name, tensor in arrived.items() if tensor is not None}
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts.values())
        low_on_memory = 2 * size > torch.cuda.mem_get_info(self._device)[0]
        tensors = {}
        with torch.cuda.stream(self._stream):
            for name, (shape, dtype) in layouts.items():
                tensor = torch.empty(shape, dtype=dtype, device=self._device)
                self._backend.broadcast(tensor, 0).wait()
                tensors[name] = tensor.cpu() if low_on_memory else tensor
        self._stream.synchronize()
        return tensors

    def _receive_measured(self, shape: list[int], dtype: torch.dtype) -> Tensor | None:
        """None if another size came. gloo does not tell, so a sentinel at each side of the declared end does.

        gloo ends the process if more comes than fits, so the buffer fits float32, in pages that stay untouched.
        In a larger group there can be no such slack, since a rank passes its whole buffer on.
        """
        size = math.prod(shape) * dtype.itemsize
        buffer_size = max(size, 4 * math.prod(shape)) + len(SENTINEL) if self._request.world_size == 2 else size
        buffer = torch.empty(buffer_size, dtype=torch.uint8)
        sentinel = torch.tensor(list(SENTINEL), dtype=torch.uint8)
        tail, beyond = buffer[size - min(len(SENTINEL), size // 2) : size], buffer[size : size + len(SENTINEL)]
        tail_sentinel, beyond_sentinel = sentinel[len(SENTINEL) - len(tail) :], sentinel[: len(beyond)]
        tail.copy_(tail_sentinel)
        beyond.copy_(beyond_sentinel)
        self._backend.broadcast(buffer, 0).wait()
        if (len(tail) and tail.equal(tail_sentinel)) or not beyond.equal(beyond_sentinel):
            return None
        return buffer[:size].view(dtype).view(shape)

    def _disconnect(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            with suppress(RuntimeError):  # the trainer may be gone
                backend.abort() if self.failed else backend.shutdown()


class WeightUpdateGroups:
    def __init__(self, device: torch.device, timeout_seconds: float) -> None:
        self._device = device
        self._timeout = timedelta(seconds=timeout_seconds)
        self._groups: dict[str, WeightUpdateGroup] = {}

    def join(self, request: InitGroup) -> Future[None]:
        if (group := self._groups.get(request.group_name)) and not group.failed:
            raise RequestError(f"There is a group {request.group_name} already. Destroy it first.")
        if request.backend == "nccl" and not (self._device.type == "cuda" and distributed.is_nccl_available()):
            raise RequestError(f"The backend nccl cannot be used on {self._device}. Pass the backend gloo.")
        if group:
            group.leave()
        group = self._groups[request.group_name] = WeightUpdateGroup(request, self._device, self._timeout)
        return group.join()

    def leave(self, request: DestroyGroup) -> Future[None]:
        if request.group_name not in self._groups:
            raise RequestError(f"There is no group {request.group_name}.")
        return self._groups.pop(request.group_name).leave()

    def receive(self, request: UpdateFromGroup) -> Future[dict[str, Tensor]]:
        if (group := self._groups.get(request.group_name)) is None or group.failed:
            raise RequestError(f"There is no group {request.group_name}. Call init_weights_update_group first.")
        layouts = zip(request.shapes, map(_dtype, request.dtypes), strict=True)
        return group.receive(dict(zip(request.names, layouts, strict=True)))

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise RequestError(f"dtypes: torch has no dtype {name}.")
    return dtype
