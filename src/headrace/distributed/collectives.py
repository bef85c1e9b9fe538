"""Collectives and point-to-point links. NCCL's are captured in CUDA graphs; Gloo's run on the host at a graph break."""

from collections import deque
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from headrace.ops import Ops

HOST = torch.device("cpu")


def share(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)


class Group:
    """A process group. All its ranks make the same calls, with tensors of the same shapes."""

    def __init__(self, ops: Ops, backend: Any) -> None:
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self._ops = ops
        self._backend = backend
        self._comm_device = _comm_device(ops, backend)

    def share(self, count: int) -> range:
        """This rank's shard of `range(count)`."""
        return share(count, self.rank, self.size)

    def all_reduce(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """All-reduce (sum), in place. With `residual`, the result is added to that, which is returned."""
        # A ring's summation order depends on where in the batch a row lies.
        if self._ops.batch_invariant and self.size > 2:
            x.copy_(self.add_up(self.all_gather(x)))
        else:
            self._run(self._backend.allreduce, x)
        return x if residual is None else residual.add_(x)

    def add_up(self, parts: Tensor) -> Tensor:
        """Sums over the first axis, in float32."""
        if self._ops.batch_invariant:
            return reduce(torch.add, parts[1:], parts[0].float())
        return parts.sum(0, dtype=torch.float32)

    def all_gather(self, x: Tensor) -> Tensor:
        """All-gather, into [ranks, *x.shape]."""
        output = x.new_empty(self.size * len(x), *x.shape[1:])
        self._run(self._backend._allgather_base, output, x)
        return output.view(self.size, *x.shape)

    def broadcast(self, x: Tensor) -> Tensor:
        """Broadcast from the group's rank 0, in place."""
        self._run(lambda staged: self._backend.broadcast(staged, 0), x)
        return x

    def all_to_all(self, rows: Tensor, sent: Tensor | None = None, expected: Tensor | None = None) -> Tensor:
        """All-to-all: rank i gets `rows[i]`, of [ranks, T, width], and finds this rank's at its own index.

        With two masks of [ranks, T], only those rows need travel, and the others may arrive as zeros. That takes their
        counts on the host, so in a CUDA graph all travel.
        """
        output = rows.new_zeros(rows.shape)
        if sent is None or expected is None or (self._comm_device != HOST and torch.cuda.is_current_stream_capturing()):
            self._run(lambda *staged: self._backend.alltoall_base(*staged, [], []), output, rows)
            return output

        def all_to_all() -> None:
            counts = [mask.sum(1).tolist() for mask in (expected, sent)]
            received = rows.new_empty(sum(counts[0]), rows.shape[2], device=self._comm_device)
            self._backend.alltoall_base(received, rows[sent].to(self._comm_device), *counts).wait()
            output[expected] = received.to(output.device)

        self._launch(all_to_all)
        return output

    def _run(self, collective: Callable[..., Any], output: Tensor, *inputs: Tensor) -> None:
        def run() -> None:
            staged = [each.to(self._comm_device).contiguous() for each in (output, *inputs)]
            collective(*staged).wait()
            if staged[0] is not output:
                output.copy_(staged[0])

        self._launch(run)

    def _launch(self, work: Callable[[], None]) -> None:
        if self._comm_device == HOST:
            self._ops.graph_break(work)
        else:
            work()


class Link:
    """A one-way send/recv channel, from its rank 0 to its rank 1. It is never captured in a graph."""

    def __init__(self, ops: Ops, backend: Any, max_in_flight: int) -> None:
        self._backend = backend
        self._comm_device = _comm_device(ops, backend)
        self._max_in_flight = max_in_flight
        self._in_flight: deque[tuple[Any, Tensor]] = deque()
        # NCCL connects at the first use, and makes the sender wait for that.
        warmup = torch.zeros(1, device=self._comm_device)
        (self.receive if backend.rank() else self.send)(warmup)

    def send(self, x: Tensor) -> None:
        """Asynchronous, or the ring of pipeline stages would deadlock."""
        if len(self._in_flight) == self._max_in_flight:
            self._in_flight.popleft()[0].wait()
        copy = x.to(self._comm_device, copy=True)
        self._in_flight.append((self._backend.send([copy], 1, 0), copy))

    def receive(self, x: Tensor) -> None:
        staged = x if x.device == self._comm_device else torch.empty_like(x, device=self._comm_device)
        self._backend.recv([staged], 0, 0).wait()
        if staged is not x:
            x.copy_(staged)


def _comm_device(ops: Ops, backend: Any) -> torch.device:
    return ops.device if backend.name() == "nccl" else HOST
