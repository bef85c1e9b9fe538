"""Finds a folder's tensors, and reads them at the disk's speed."""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.contract.checkpoint import SLICED, has_safetensors, read_shard_index, weights_file
from headrace.contract.errors import StartupError
from headrace.layers.division import Cut, stretch
from headrace.models.pickled import read_pickled

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store this, though it follows from the config
DTYPES = {
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "I8": torch.int8, "U8": torch.uint8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip
PIECE_ELEMENTS = 1 << 21
LARGEST_BUFFER = 64 << 20  # bytes; a tensor that must be read whole, and is larger, gets memory of its own
READERS = 8  # a solid-state disk reaches its speed only with several reads in flight


class Stored(NamedTuple):
    path: Path
    offset: int
    name: str  # in the file
    shape: tuple[int, ...]
    number_format: str
    view: tuple[tuple[int, ...], tuple[Callable[[Tensor], Tensor], ...]] | None = None
    """If its rows do not lie in order: the shape to read, and the steps from that to this."""
    held: Tensor | None = None  # if it is in memory: the bytes that `offset` counts in, in place of the file's
    slices: tuple["Stored", ...] = ()  # if it was split among files: its equal parts, by rows or else by columns

    @property
    def is_plain(self) -> bool:
        """Its rows lie in order, in one file."""
        return not (self.view or self.slices or self.held is not None)

    @property
    def dtype(self) -> torch.dtype:
        if self.number_format not in DTYPES:
            raise StartupError(f"{self.name} is stored as {self.number_format}, which is not supported.")
        return DTYPES[self.number_format]


class Piece(NamedTuple):
    """Rows of a tensor, from `first` on."""

    name: str
    first: int
    rows: Tensor


class Block(NamedTuple):
    """What is read for one piece."""

    name: str
    first: int  # the piece's first row, among those that are wanted
    start: int  # and among those that are stored
    shape: tuple[int, ...]
    cut: Cut | None


class Checkpoint:
    """The tensors of a folder. If it has an index, that alone says which count, and in which file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = read_shard_index(folder)
        if index is None and not weights_file(folder).is_file() and (files := sorted(folder.glob(SLICED))):
            tensors = _read_sliced(files)
        elif index is None:
            if not weights_file(folder).is_file():
                raise StartupError(
                    f"{folder} has no model.safetensors, no pytorch_model.bin and no index of either. Other formats "
                    "are not supported. To run on random weights, pass --load-format dummy."
                )
            tensors = _read_header(weights_file(folder))
        else:
            shards = {file: _read_header(folder / file) for file in sorted(set(index.values()))}
            for name, file in index.items():
                if name not in shards[file]:
                    raise StartupError(f"The index says that {file} holds {name}, but it does not.")
            tensors = {name: shards[file][name] for name, file in index.items()}
        self.tensors = {name: stored for name, stored in tensors.items() if not name.endswith(DERIVED)}

    def include(self, file: str) -> None:
        """The tensors of one more file in the folder."""
        if not (self.folder / file).is_file():
            raise StartupError(f"{self.folder} has no {file}.")
        self.tensors |= _read_header(self.folder / file)

    def read(self, names: Iterable[str], pinned: bool = False, cuts: Mapping[str, Cut] = {}) -> Iterator[Piece]:
        """A piece is valid until the next is asked for. Of a tensor in `cuts`, only that is read.

        Threads read ahead into a few buffers. safetensors' own reader holds the GIL and touches new memory for each
        tensor, and mapping would keep the whole file resident beside the weights.
        """
        blocks = [block for name in names for block in self._blocks(name, cuts.get(name))]
        sizes = [math.prod(block.shape) * self.tensors[block.name].dtype.itemsize for block in blocks]
        size = max((each for each in sizes if each <= LARGEST_BUFFER), default=0)
        buffers = [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for _ in range(READERS)]
        reads: deque[Future[Piece]] = deque()
        with ThreadPoolExecutor(READERS) as readers:
            for index, block in enumerate(blocks):
                if len(reads) == READERS:
                    yield reads.popleft().result()
                buffer = (
                    buffers[index % READERS] if sizes[index] <= size else torch.empty(sizes[index], dtype=torch.uint8)
                )
                reads.append(readers.submit(self._read_piece, buffer, block))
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
        """On the host. Where it lies plainly in a file, only what is looked at gets read."""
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

    def _blocks(self, name: str, cut: Cut | None) -> Iterator[Block]:
        stored = self.tensors[name]
        if stored.view or not stored.shape:
            yield Block(name, 0, 0, stored.view[0] if stored.view else (), cut)
            return
        rows, *row_shape = stored.shape
        most, first = max(1, PIECE_ELEMENTS // math.prod(row_shape)), 0
        for run in cut.rows if cut else [range(rows)]:
            for start in run[::most]:
                yield Block(name, first + start - run.start, start, (min(most, run.stop - start), *row_shape), cut)
            first += len(run)

    def _read_piece(self, buffer: Tensor, block: Block) -> Piece:
        stored, shape, columns = self.tensors[block.name], block.shape, block.cut and block.cut.columns
        size = stored.dtype.itemsize
        if columns and stored.is_plain:
            raw = buffer[: shape[0] * len(columns) * size].view(shape[0], -1)
            _read_columns(raw.numpy(), stored, block.start, columns)
            return Piece(block.name, block.first, raw.view(stored.dtype))
        raw = buffer[: math.prod(shape) * size]
        # Through numpy, since torch would refuse to write in inference mode.
        _read_rows(raw.numpy().reshape(*shape[:1] or (1,), math.prod(shape[1:]) * size), stored, block.start)
        return _piece(block, raw, stored)


class HeldCheckpoint(Checkpoint):
    """Tensors that are in memory, on any device. They are read where they are."""

    def __init__(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        self.folder = folder
        self.tensors = {
            name: _held(folder, name, tensor.contiguous())
            for name, tensor in tensors.items()
            if not name.endswith(DERIVED)
        }

    def include(self, file: str) -> None:
        """Only what was given counts."""

    def read(self, names: Iterable[str], pinned: bool = False, cuts: Mapping[str, Cut] = {}) -> Iterator[Piece]:
        for name in names:
            stored = self.tensors[name]
            if stored.held is None or stored.slices:  # it was added from a file
                yield from super().read([name], pinned, cuts)
                continue
            for block in self._blocks(name, cuts.get(name)):
                start = stored.offset + block.start * math.prod(block.shape[1:]) * stored.dtype.itemsize
                yield _piece(block, stored.held[start:], stored)


def _piece(block: Block, raw: Tensor, stored: Stored) -> Piece:
    rows = raw[: math.prod(block.shape) * stored.dtype.itemsize].view(stored.dtype).view(block.shape)
    for step in stored.view[1] if stored.view else ():
        rows = step(rows)
    if block.cut:
        rows = block.cut.of(rows) if stored.view else block.cut.columns_of(rows)
    return Piece(block.name, block.first, rows)


def _read_columns(target: NDArray[np.uint8], stored: Stored, first: int, columns: range) -> None:
    """Through a mapping of just those rows, since a call for each would take far longer."""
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
        if stored.held is None:
            _read_into(raw, stored.path, start)
        else:
            raw[:] = stored.held[start : start + len(raw)].numpy()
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


def _held(path: Path, name: str, tensor: Tensor) -> Stored:
    number_format = next((key for key, dtype in DTYPES.items() if dtype == tensor.dtype), str(tensor.dtype))
    flat = tensor.as_strided((tensor.numel(),), (1,))  # a lone element counts as contiguous whatever its stride
    return Stored(path, 0, name, tuple(tensor.shape), number_format, held=flat.view(torch.uint8))


def _read_sliced(files: list[Path]) -> dict[str, Stored]:
    """A rank's slice of a tensor is named `name@rank`. Only the family knows along which axis they join."""
    tensors: dict[str, Stored] = {}
    for path in files:
        rank = path.stem.rpartition("-")[2]
        for name, stored in _read_header(path).items():
            if (earlier := tensors.setdefault(name if rank == "common" else f"{name}@{rank}", stored)) is not stored:
                raise StartupError(f"Both {earlier.path.name} and {path.name} hold {name}.")
    return tensors


def _read_header(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise StartupError(f"The index names the shard {path.name}, but {path.parent} does not have it.")
    if path.suffix == ".bin" and not has_safetensors(path.parent):
        return {name: _held(path, name, tensor) for name, tensor in read_pickled(path).items()}
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
            return {
                name: Stored(path, file.tell() + entry["data_offsets"][0], name, tuple(entry["shape"]), entry["dtype"])
                for name, entry in entries.items()
            }
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or incomplete: {error}") from None
