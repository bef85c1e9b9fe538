"""CUDA graphs that can be dropped. Each is then captured again at its next replay.

Work that cannot be captured is a graph break: it runs eagerly between the pieces of a piecewise graph.
"""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

Segments = list[Callable[[], None]]


class Graphs:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._all: WeakSet[Graph] = WeakSet()
        self._pool: Any = None  # graphs never run at the same time, so they share their scratch memory
        self._newest: torch.cuda.CUDAGraph | None = None  # torch ends a pool with the last graph that uses it
        self._segments: Segments | None = None  # while capturing
        self._capturing: torch.cuda.CUDAGraph | None = None

    def add(self, forward: Callable[[], Tensor]) -> "Graph":
        self._all.add(graph := Graph(self, forward))
        return graph

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Segments, Tensor]:
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
        segments = self._segments = []
        with torch.cuda.stream(self._stream):
            self._begin(segments)
            try:
                return segments, forward()
            finally:
                self._segments = None
                self._end()

    def graph_break(self, work: Callable[[], None]) -> None:
        if self._segments is None:
            work()
            return
        self._end()
        self._segments.append(work)
        self._begin(self._segments)

    def drop(self) -> None:
        for graph in self._all:
            graph.captured = None
        self._pool = self._newest = None

    def _begin(self, segments: Segments) -> None:
        graph = self._capturing = torch.cuda.CUDAGraph()
        # Other threads, another engine's among them, may go on using the GPU meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        segments.append(graph.replay)

    def _end(self) -> None:
        assert self._capturing is not None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._capturing.capture_end()
        self._newest, self._capturing = self._capturing, None  # only now, since no graph may be freed during a capture

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Captures need a stream of their own, and cuBLAS must have its workspaces there before the first."""
        stream = torch.cuda.Stream(self._device)
        with torch.cuda.stream(stream):
            square = torch.zeros(64, 64, dtype=self._dtype, device=self._device)
            for bias in (None, square[0]):
                torch.nn.functional.linear(square, square, bias)
        stream.synchronize()
        return stream


class Graph:
    def __init__(self, graphs: Graphs, forward: Callable[[], Tensor]) -> None:
        self._graphs = graphs
        self._forward = forward
        self.captured: tuple[Segments, Tensor] | None = None

    def replay(self) -> Tensor:
        if self.captured is None:
            self.captured = self._graphs.capture(self._forward)
        segments, output = self.captured
        for segment in segments:
            segment()
        return output
