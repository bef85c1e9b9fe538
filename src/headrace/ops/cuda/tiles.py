"""GEMM tile configs, and the tuning tables that hold the fastest for a GPU.

A table is a JSON file for one model of GPU. Some ship in `tables/`, and `headrace tune` writes to the cache folder.
"""

import logging
import re
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from headrace.config.cache_dir import cache_folder
from headrace.errors import StartupError
from headrace.ops.cuda.gpu import Gpu

BUILTIN_TABLES = Path(__file__).parent / "tables"
SIDES = (16, 32, 64, 128, 256)
ALLOWED = (SIDES, SIDES, (64, 128, 256, 512), (4, 8), range(1, 17))  # for each field of a tile
LARGEST_STAGE = 96 << 10

logger = logging.getLogger(__name__)


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int  # BLOCK_K times the size of an activation
    warps: int
    stages: int

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * self.block_k_bytes

    def within(self, gpu: Gpu) -> "Tile":
        """With no more stages than shared memory holds."""
        return self._replace(stages=min(self.stages, gpu.shared_bytes // self.stage_bytes))


Tiles = dict[str, dict[int, Tile]]
"""By a GEMM's name, and then by the power of two of the tokens."""


class Table(msgspec.Struct):
    version: Literal[1]
    card: str  # the GPU's name, for the reader; the file's name decides
    tiles: Tiles

    def __post_init__(self) -> None:
        for tokens, tile in (entry for sizes in self.tiles.values() for entry in sizes.items()):
            allowed = all(size in sizes for size, sizes in zip(tile, ALLOWED, strict=True))
            if not (allowed and tokens.bit_count() == 1 and tile.stage_bytes <= LARGEST_STAGE):
                raise ValueError(f"no kernel has the tile {list(tile)} for {tokens} tokens")


def read_tiles(gpu: Gpu) -> Tiles:
    """The user's own come before those that ship."""
    return _read(BUILTIN_TABLES / _file_name(gpu)) | _read(_own_path(gpu))


def save_tiles(gpu: Gpu, tiles: Tiles) -> Path:
    """Adds to the user's table."""
    path = _own_path(gpu)
    merged = _load(path) | tiles
    lines = [f"  {_json(name)}: {_json(merged[name])}" for name in sorted(merged)]
    unfinished, head = path.with_suffix(".part"), f'{{"version": 1, "card": {_json(gpu.name)}, "tiles": {{\n'
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(head + ",\n".join(lines) + "\n}}\n")
        return unfinished.replace(path)
    except OSError as error:
        raise StartupError(f"The table cannot be saved: {error}. XDG_CACHE_HOME names another folder.") from None


def _read(path: Path) -> Tiles:
    try:
        return _load(path)
    except StartupError as error:
        logger.warning("%s Default tiles are used.", error)
        return {}


def _load(path: Path) -> Tiles:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Table).tiles
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise StartupError(f"{path} is no tuning table that this release reads ({error}). Move it away.") from None


def _own_path(gpu: Gpu) -> Path:
    return cache_folder() / "tables" / _file_name(gpu)


def _file_name(gpu: Gpu) -> str:
    return re.sub(r"\W+", "-", gpu.name.lower()) + ".json"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
