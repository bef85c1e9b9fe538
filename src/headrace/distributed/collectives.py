"""Collectives. NCCL's are part of a recording, and Gloo's run on the host between two of its segments."""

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
    """Ranks that all make the same calls, with tensors of the same shapes."""

    def __init__(self, ops: Ops, backend: Any) -> None:
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self._ops = ops
        self._backend = backend
        self._wire = _wire_device(ops, backend)

    def share(self, count: int) -> range:
        """This rank's part of so many things."""
        return share(count, self.rank, self.size)

    def sum(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Over the ranks, in place. With `residual`, the result is added to that, which is returned."""
        if self._ops.batch_invariant and self.size > 2:  # a ring's order depends on where in the batch a row lies
            x.copy_(self.add_up(self.gather(x)))
        else:
            self._run(self._backend.allreduce, x)
        return x if residual is None else residual.add_(x)

    def add_up(self, parts: Tensor) -> Tensor:
        """Over the first axis, in float32."""
        if self._ops.batch_invariant:
            return reduce(torch.add, parts[1:], parts[0].float())
        return parts.sum(0, dtype=torch.float32)

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, ...]"""
        output = x.new_empty(self.size * len(x), *x.shape[1:])
        self._run(self._backend._allgather_base, output, x)
        return output.view(self.size, *x.shape)

    def broadcast(self, x: Tensor) -> Tensor:
        """From the first rank, in place."""
        self._run(lambda staged: self._backend.broadcast(staged, 0), x)
        return x

    def exchange(self, rows: Tensor, sent: Tensor | None = None, expected: Tensor | None = None) -> Tensor:
        """All to all: rank i gets `rows[i]`, of [ranks, T, width], and finds this rank's at its own index.

        With two masks of [ranks, T], only those rows need travel, and the others may arrive as zeros. That takes their
        counts on the host, so in a CUDA graph all travel.
        """
        output = rows.new_zeros(rows.shape)
        if sent is None or expected is None or (self._wire != HOST and torch.cuda.is_current_stream_capturing()):
            self._run(lambda *staged: self._backend.alltoall_base(*staged, [], []), output, rows)
            return output

        def exchange() -> None:
            counts = [mask.sum(1).tolist() for mask in (expected, sent)]
            arrived = rows.new_empty(sum(counts[0]), rows.shape[2], device=self._wire)
            self._backend.alltoall_base(arrived, rows[sent].to(self._wire), *counts).wait()
            output[expected] = arrived.to(output.device)

        self._place(exchange)
        return output

    def _run(self, collective: Callable[..., Any], output: Tensor, *inputs: Tensor) -> None:
        def run() -> None:
            staged = [each.to(self._wire).contiguous() for each in (output, *inputs)]
            collective(*staged).wait()
            if staged[0] is not output:
                output.copy_(staged[0])

        self._place(run)

    def _place(self, work: Callable[[], None]) -> None:
        if self._wire == HOST:
            self._ops.graph_break(work)
        else:
            work()


class Link:
    """One way between two ranks, from its rank 0 to its rank 1. It is never recorded."""

    def __init__(self, ops: Ops, backend: Any, most_underway: int) -> None:
        self._backend = backend
        self._wire = _wire_device(ops, backend)
        self._most_underway = most_underway
        self._underway: deque[tuple[Any, Tensor]] = deque()
        # NCCL connects at the first use, and makes the sender wait for that.
        greeting = torch.zeros(1, device=self._wire)
        (self.receive if backend.rank() else self.send)(greeting)

    def send(self, x: Tensor) -> None:
        """It does not wait for the receiver, or a ring of stages would wait for itself."""
        if len(self._underway) == self._most_underway:
            self._underway.popleft()[0].wait()
        copy = x.to(self._wire, copy=True)
        self._underway.append((self._backend.send([copy], 1, 0), copy))

    def receive(self, x: Tensor) -> None:
        staged = x if x.device == self._wire else torch.empty_like(x, device=self._wire)
        self._backend.recv([staged], 0, 0).wait()
        if staged is not x:
            x.copy_(staged)


def _wire_device(ops: Ops, backend: Any) -> torch.device:
    return ops.device if backend.name() == "nccl" else HOST
