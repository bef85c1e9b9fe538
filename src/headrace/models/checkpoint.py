"""Finds a folder's tensors, and reads them at the disk's speed."""

import json
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.contract.checkpoint import read_shard_index
from headrace.contract.errors import StartupError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store this, though it follows from the config
FLOAT_FORMATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
PIECE_ELEMENTS = 1 << 21
READERS = 8  # a solid-state disk reaches its speed only with several reads in flight


class Stored(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    number_format: str


class Piece(NamedTuple):
    """Rows of a tensor, from `first` on."""

    name: str
    first: int
    rows: Tensor


class Checkpoint:
    """The tensors of a folder. If it has an index, that alone says which count, and in which file."""

    def __init__(self, folder: Path) -> None:
        index = read_shard_index(folder)
        if index is None:
            if not (folder / "model.safetensors").is_file():
                raise StartupError(
                    f"{folder} has neither model.safetensors nor model.safetensors.index.json, and other formats are "
                    "not supported. To run on random weights, pass --load-format dummy."
                )
            tensors = _read_header(folder / "model.safetensors")
        else:
            shards = {file: _read_header(folder / file) for file in sorted(set(index.values()))}
            for name, file in index.items():
                if name not in shards[file]:
                    raise StartupError(f"The index says that {file} holds {name}, but it does not.")
            tensors = {name: shards[file][name] for name, file in index.items()}
        self.tensors = {name: stored for name, stored in tensors.items() if not name.endswith(DERIVED)}

    def read(self, names: Iterable[str], pinned: bool = False) -> Iterator[Piece]:
        """A piece is valid until the next is asked for.

        Threads read ahead into a few buffers. safetensors' own reader holds the GIL and touches new memory for each
        tensor, and mapping would keep the whole file resident beside the weights.
        """
        cuts = [(name, *cut) for name in names for cut in self._cut(name)]
        size = max(math.prod(shape) * self._dtype(name).itemsize for name, _, shape in cuts)
        buffers = [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for _ in range(READERS)]
        reads: deque[Future[Piece]] = deque()
        with ThreadPoolExecutor(READERS) as readers:
            for index, cut in enumerate(cuts):
                if len(reads) == READERS:
                    yield reads.popleft().result()
                reads.append(readers.submit(self._read_piece, buffers[index % READERS], *cut))
            yield from (read.result() for read in reads)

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

    def _dtype(self, name: str) -> torch.dtype:
        number_format = self.tensors[name].number_format
        if number_format not in FLOAT_FORMATS:
            raise StartupError(f"{name} is stored as {number_format}, and quantised weights are not supported.")
        return FLOAT_FORMATS[number_format]

    def _cut(self, name: str) -> list[tuple[int, tuple[int, ...]]]:
        """The first row and the shape of each piece."""
        rows, *row_shape = self.tensors[name].shape
        most = max(1, PIECE_ELEMENTS // math.prod(row_shape))
        return [(first, (min(most, rows - first), *row_shape)) for first in range(0, rows, most)]

    def _read_piece(self, buffer: Tensor, name: str, first: int, shape: tuple[int, ...]) -> Piece:
        stored, dtype = self.tensors[name], self._dtype(name)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        raw = buffer[: shape[0] * row_bytes]
        with stored.path.open("rb") as file:
            start = file.seek(stored.offset + first * row_bytes)
            if hasattr(os, "posix_fadvise"):  # or the kernel would ask the disk for it a little at a time
                os.posix_fadvise(file.fileno(), start, len(raw), os.POSIX_FADV_WILLNEED)
            if file.readinto(raw.numpy().data) != len(raw):
                raise StartupError(f"{stored.path} became shorter while it was being read.")
        return Piece(name, first, raw.view(dtype).view(shape))


def _read_header(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise StartupError(f"The index names the shard {path.name}, but {path.parent} does not have it.")
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
            return {
                name: Stored(path, file.tell() + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
                for name, entry in entries.items()
            }
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or incomplete: {error}") from None
