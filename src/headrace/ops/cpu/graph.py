"""The CPU's counterpart of a CUDA graph: captures a forward pass, so that a replay is one native call.

A torch op in the pass ends one segment of native calls, and is replayed before the next, into the same memory.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.ops.cpu.library import Native
from headrace.ops.cpu.structs import Fields
from headrace.ops.reference.ops import map_zeros

Arena = dict[int, list[NDArray[np.float32]]]
"""Activation buffers by size. Only one graph runs at a time, so all of them use the same buffers."""


class CpuGraph(TorchDispatchMode):
    def __init__(self, native: Native, arena: Arena) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._native = native
        self._arena = arena
        self._free: Arena = defaultdict(list, {size: buffers[::-1] for size, buffers in arena.items()})
        self._lent: set[int] = set()  # addresses in the arena
        self._calls: list[bytes] = []
        self._segments: list[Callable[[], Any]] = []
        self._referenced: list[Tensor] = []  # the calls hold bare addresses

    def allocate(self, elements: int) -> Tensor:
        """A buffer that returns to the arena when its last view dies, so a pass needs little more than one layer's."""
        size = 1 << (elements - 1).bit_length()
        if not self._free[size]:
            with torch._C._DisableTorchDispatch():
                self._free[size].append(map_zeros((size,), torch.float32, huge_pages=True).numpy())
            self._arena.setdefault(size, []).append(self._free[size][0])
        buffer = self._free[size].pop()
        loan = buffer[:elements]
        weakref.finalize(loan, self._free[size].append, buffer)
        tensor = torch.from_numpy(loan)
        self._lent.add(tensor.data_ptr())
        return tensor

    def add(self, kernel: str, arguments: Fields) -> None:
        tensors: list[Tensor] = []
        self._calls.append(self._native.encode(kernel, arguments, tensors))
        self._referenced += (tensor for tensor in tensors if tensor.untyped_storage().data_ptr() not in self._lent)

    def end_segment(self) -> None:
        if self._calls:
            self._segments.append(partial(self._native.run, b"".join(self._calls)))
            self._calls.clear()
            self._segments[-1]()

    def graph_break(self, work: Callable[[], None]) -> None:
        self.end_segment()
        self._segments.append(work)
        with torch._C._DisableTorchDispatch():
            work()

    def replay(self) -> None:
        for segment in self._segments:
            segment()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it, which takes over a second

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        run = partial(op, *args, **(kwargs or {}))
        if op.is_view:
            return run()
        self.end_segment()
        result = run()
        if op._schema.is_mutable:
            self._segments.append(run)
        elif isinstance(result, Tensor):
            self._segments.append(lambda: result.copy_(run()))
        elif isinstance(result, tuple | list):
            self._segments.append(lambda: torch._foreach_copy_(list(result), list(run())))
        else:
            raise RuntimeError(f"{op} reads a tensor's value, which would be frozen into the graph.")
        return result
