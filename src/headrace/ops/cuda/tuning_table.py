"""The tuning table: for one model of GPU, the fastest config of each kernel, by problem and number of tokens.

It is a JSON file. Some ship in `tables/`, and `headrace tune` writes to the cache folder.
"""

import logging
import re
from collections.abc import Callable, Mapping
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from headrace.config.cache_dir import cache_folder, write_atomically
from headrace.errors import StartupError
from headrace.ops.cuda.gpu import Gpu
from headrace.ops.quant import QuantScheme

BUILTIN_TABLES = Path(__file__).parent / "tables"
TRITON_MOE = "triton moe"  # the one kernel of version 1

Config = TypeVar("Config", bound=tuple[int, ...])
ByTokens = dict[int, tuple[int, ...]]

logger = logging.getLogger(__name__)


class Key(NamedTuple):
    kernel: str
    problem: str
    tokens: int  # the kernel's bucket


Table = dict[Key, tuple[int, ...]]


class Version1(msgspec.Struct, tag_field="version", tag=1):
    card: str
    tiles: dict[str, ByTokens]


class Version2(msgspec.Struct, tag_field="version", tag=2):
    gpu: str  # for the reader; the file's name decides
    kernels: dict[str, dict[str, ByTokens]]


def dense_problem(n: int, k: int, scheme: QuantScheme | None, x_bytes: int) -> str:
    return f"{n}x{k} {_formats(scheme, x_bytes)}"


def grouped_problem(
    top_k: int, experts: int, n: int, k: int, gated: bool, scheme: QuantScheme | None, x_bytes: int
) -> str:
    return f"{top_k} of {experts}x{n}x{k} {'gated' if gated else 'down'} {_formats(scheme, x_bytes)}"


def tuned(gpu: Gpu, key: Key, default: Config, is_valid: Callable[[Config], bool]) -> Config:
    """The table's config, of the type of `default`, or else that one."""
    table = read_table(gpu)
    if key not in table:
        return default
    if len(table[key]) == len(default) and is_valid(config := type(default)(*table[key])):  # type: ignore[arg-type]
        return config
    logger.warning(
        "The %s kernel has no config %s for %s at %d tokens, so the default is used.",
        key[0],
        list(table.pop(key)),
        *key[1:],
    )
    return default


@cache
def read_table(gpu: Gpu) -> Table:
    """The user's own configs come before those that ship."""
    table: Table = {}
    for path in (BUILTIN_TABLES / _file_name(gpu), _own_path(gpu)):
        try:
            table |= _load(path)
        except StartupError as error:
            logger.warning("%s Default configs are used.", error)
    return table


def save_table(gpu: Gpu, configs: Mapping[Key, tuple[int, ...]]) -> Path:
    """Adds to the user's table, with a line for each problem."""
    path = _own_path(gpu)
    table = _load(path) | dict(configs)
    kernels = []
    for kernel, keys in groupby(sorted(table), lambda key: key.kernel):
        lines = [
            f"    {_json(problem)}: {_json({key.tokens: table[key] for key in own})}"
            for problem, own in groupby(keys, lambda key: key.problem)
        ]
        kernels.append(f"  {_json(kernel)}: {{\n" + ",\n".join(lines) + "\n  }")
    text = f'{{"version": 2, "gpu": {_json(gpu.name)}, "kernels": {{\n' + ",\n".join(kernels) + "\n}}\n"
    try:
        write_atomically(path, text.encode())
    except OSError as error:
        raise StartupError(f"The table cannot be saved: {error}. XDG_CACHE_HOME names another folder.") from None
    read_table.cache_clear()
    return path


def _load(path: Path) -> Table:
    try:
        stored = msgspec.json.decode(path.read_text("utf-8-sig"), type=Version1 | Version2)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise StartupError(f"{path} is no tuning table that this release reads ({error}). Move it away.") from None
    kernels = {TRITON_MOE: stored.tiles} if isinstance(stored, Version1) else stored.kernels
    return {
        Key(kernel, problem, tokens): config
        for kernel, problems in kernels.items()
        for problem, configs in problems.items()
        for tokens, config in configs.items()
    }


def _formats(scheme: QuantScheme | None, x_bytes: int) -> str:
    """The two 16-bit formats are equally fast."""
    weights = f"{scheme.code.name.lower()}/{scheme.group} by " if scheme else ""
    return f"{weights}{8 * x_bytes} bits"


def _own_path(gpu: Gpu) -> Path:
    return cache_folder() / "tables" / _file_name(gpu)


def _file_name(gpu: Gpu) -> str:
    return re.sub(r"\W+", "-", gpu.name.lower()) + ".json"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
