"""The checkpoint reader: streams tensors, or a rank's slices of them, at the disk's speed."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.errors import StartupError
from headrace.layers.sharding import ShardSlice, stretch
from headrace.models.loader.tensor_index import Stored, find_in_folder, find_in_memory, read_header

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
PIECE_ELEMENTS = 1 << 21
LARGEST_BUFFER = 64 << 20  # bytes; a tensor that must be read whole, and is larger, gets memory of its own
READERS = 8  # a solid-state disk reaches its speed only with several reads in flight


class Piece(NamedTuple):
    """Rows of a tensor, from `first` on."""

    name: str
    first: int
    rows: Tensor


class ReadPlan(NamedTuple):
    """The read that produces one `Piece`."""

    name: str
    first: int  # the piece's first row, counted in the rank's slice
    start: int  # the same row, counted in the stored tensor
    shape: tuple[int, ...]
    shard: ShardSlice | None


class Checkpoint:
    def __init__(self, folder: Path, tensors: dict[str, Stored] | None = None) -> None:
        """By default, the tensors are those of the folder."""
        self.folder = folder
        self.tensors = find_in_folder(folder) if tensors is None else tensors

    def include(self, file: str) -> None:
        """Adds the tensors of another file in the folder."""
        if not (self.folder / file).is_file():
            raise StartupError(f"{self.folder} has no {file}.")
        self.tensors |= read_header(self.folder / file)

    def float32_names(self) -> set[str]:
        return {name for name, stored in self.tensors.items() if stored.number_format == "F32"}

    def read(
        self, names: Iterable[str], pinned: bool = False, shards: Mapping[str, ShardSlice] = {}
    ) -> Iterator[Piece]:
        """Yields pieces, each valid until the next is requested. Of a tensor in `shards`, only that slice is read.

        Threads read ahead into a few buffers. safetensors' own reader holds the GIL and touches new memory for each
        tensor, and mapping would keep the whole file resident beside the weights.
        """
        plans = [plan for name in names for plan in self._plan_reads(name, shards.get(name))]
        sizes = [math.prod(plan.shape) * self.tensors[plan.name].dtype.itemsize for plan in plans]
        size = max((each for each in sizes if each <= LARGEST_BUFFER), default=0)
        buffers = [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for _ in range(READERS)]
        reads: deque[Future[Piece]] = deque()
        with ThreadPoolExecutor(READERS) as pool:
            for index, plan in enumerate(plans):
                if len(reads) == READERS:
                    yield reads.popleft().result()
                buffer = (
                    buffers[index % READERS] if sizes[index] <= size else torch.empty(sizes[index], dtype=torch.uint8)
                )
                reads.append(pool.submit(self._read_piece, buffer, plan))
            yield from (read.result() for read in reads)

    def read_whole(self, names: Iterable[str], device: torch.device) -> Iterator[tuple[str, Tensor]]:
        for name, first, rows in self.read(names, pinned=device.type == "cuda"):
            if not first:
                whole = torch.empty(self.tensors[name].shape, dtype=rows.dtype, device=device)
            target, rows = torch.atleast_1d(whole, rows)
            target[first : first + len(rows)] = rows
            if first + len(rows) == len(target):
                yield name, whole

    def map(self, name: str) -> Tensor:
        """Returns a host tensor. A matrix that is stored contiguously is memory-mapped, and so read lazily."""
        stored = self.tensors[name]
        if not stored.is_plain or len(stored.shape) != 2:
            return next(self.read_whole([name], torch.device("cpu")))[1]
        return torch.from_numpy(_map_rows(stored, 0, stored.shape[0])).view(stored.dtype)

    def tie_head(self) -> bool:
        """Makes head and embedding one tensor, unless both are stored and differ: transformers then keeps both."""
        if HEAD in self.tensors:
            if EMBEDDING in self.tensors and not self._equal(HEAD, EMBEDDING):
                return False
            self.tensors.setdefault(EMBEDDING, self.tensors.pop(HEAD))
        return True

    def _equal(self, one: str, other: str) -> bool:
        return self.tensors[one].shape == self.tensors[other].shape and all(
            torch.equal(left.rows, right.rows) for left, right in zip(self.read([one]), self.read([other]), strict=True)
        )

    def _plan_reads(self, name: str, shard: ShardSlice | None) -> Iterator[ReadPlan]:
        stored = self.tensors[name]
        if stored.view or not stored.shape:
            yield ReadPlan(name, 0, 0, stored.view[0] if stored.view else (), shard)
            return
        rows, *row_shape = stored.shape
        max_rows, first = max(1, PIECE_ELEMENTS // math.prod(row_shape)), 0
        for run in shard.rows if shard else [range(rows)]:
            for start in run[::max_rows]:
                shape = (min(max_rows, run.stop - start), *row_shape)
                yield ReadPlan(name, first + start - run.start, start, shape, shard)
            first += len(run)

    def _read_piece(self, buffer: Tensor, plan: ReadPlan) -> Piece:
        stored, shape = self.tensors[plan.name], plan.shape
        columns = plan.shard and plan.shard.columns
        size = stored.dtype.itemsize
        if columns and stored.is_plain:
            raw = buffer[: shape[0] * len(columns) * size].view(shape[0], -1)
            _read_columns(raw.numpy(), stored, plan.start, columns)
            return Piece(plan.name, plan.first, raw.view(stored.dtype))
        raw = buffer[: math.prod(shape) * size]
        # Through numpy, since torch would refuse to write in inference mode.
        _read_rows(raw.numpy().reshape(*shape[:1] or (1,), math.prod(shape[1:]) * size), stored, plan.start)
        return _piece(plan, raw, stored)


class InMemoryCheckpoint(Checkpoint):
    """A checkpoint of tensors that are in memory, on any device. They are read in place."""

    def __init__(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(folder, find_in_memory(folder, tensors))

    def include(self, file: str) -> None:
        """Does nothing: only the given tensors count."""

    def read(
        self, names: Iterable[str], pinned: bool = False, shards: Mapping[str, ShardSlice] = {}
    ) -> Iterator[Piece]:
        for name in names:
            stored = self.tensors[name]
            if stored.in_memory is None or stored.slices:  # it was added from a file
                yield from super().read([name], pinned, shards)
                continue
            for plan in self._plan_reads(name, shards.get(name)):
                start = stored.offset + plan.start * math.prod(plan.shape[1:]) * stored.dtype.itemsize
                yield _piece(plan, stored.in_memory[start:], stored)


def _piece(plan: ReadPlan, raw: Tensor, stored: Stored) -> Piece:
    rows = raw[: math.prod(plan.shape) * stored.dtype.itemsize].view(stored.dtype).view(plan.shape)
    for step in stored.view[1] if stored.view else ():
        rows = step(rows)
    if plan.shard:
        rows = plan.shard.of(rows) if stored.view else plan.shard.columns_of(rows)
    return Piece(plan.name, plan.first, rows)


def _read_columns(target: NDArray[np.uint8], stored: Stored, first: int, columns: range) -> None:
    """Reads through an mmap of just those rows, since a read call for each row would take far longer."""
    run = stretch(columns, stored.dtype.itemsize)
    target[:] = _map_rows(stored, first, len(target))[:, run.start : run.stop]


def _map_rows(stored: Stored, first: int, count: int) -> NDArray[np.uint8]:
    width = stored.shape[1] * stored.dtype.itemsize
    try:
        return np.memmap(stored.path, np.uint8, "c", stored.offset + first * width, (count, width))
    except ValueError:
        raise StartupError(f"{stored.path} became shorter while it was being read.") from None


def _read_rows(target: NDArray[np.uint8], stored: Stored, first: int) -> None:
    """`target` is [rows, bytes of a row]."""
    if not stored.slices:
        raw, start = target.reshape(-1), stored.offset + first * target.shape[1]
        if stored.in_memory is None:
            _read_into(raw, stored.path, start)
        else:
            raw[:] = stored.in_memory[start : start + len(raw)].numpy()
    elif (height := stored.slices[0].shape[0]) < stored.shape[0]:
        for rows in np.split(target, range(height - first % height, len(target), height)):
            _read_rows(rows, stored.slices[first // height], first % height)
            first += len(rows)
    else:
        for part, columns in zip(stored.slices, np.hsplit(target, len(stored.slices)), strict=True):
            _read_rows(block := np.empty(columns.shape, np.uint8), part, first)
            columns[:] = block


def _read_into(raw: NDArray[np.uint8], path: Path, start: int) -> None:
    with path.open("rb") as file:
        file.seek(start)
        if hasattr(os, "posix_fadvise"):  # or the kernel would ask the disk for it a little at a time
            os.posix_fadvise(file.fileno(), start, len(raw), os.POSIX_FADV_WILLNEED)
        if file.readinto(raw.data) != len(raw):
            raise StartupError(f"{path} became shorter while it was being read.")
